"""The newest release of each library that the test suite has passed on. docs/platforms.md has the whole table."""

from __future__ import annotations

import re
import sys

NEWEST_TESTED = {"torch": (2, 16), "transformers": (5, 27), "diffusers": (0, 44)}


def untested(*libraries: str) -> list[str]:
    """Those of the libraries that are newer than that, each with its version. None is imported for this."""
    versions = {name: str(getattr(sys.modules.get(name), "__version__", "0")) for name in libraries}
    return [
        f"{name} {version}"
        for name, version in versions.items()
        if tuple(map(int, re.findall(r"\d+", version)[:2])) > NEWEST_TESTED[name]
    ]
