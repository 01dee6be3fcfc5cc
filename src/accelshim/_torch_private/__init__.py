"""Every private torch name that accelshim uses, one module for each area. A test fails if one of them moves.

A module lists its names in `NAMES`. Each is imported on first use, so `import accelshim` does not load Dynamo.
A warm start traces nothing, but does import Dynamo, for the helpers that guards call.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any


def lazy(namespace: dict[str, Any], names: Mapping[str, str]) -> Callable[[str], Any]:
    """A module's `__getattr__`, for `names` that map to `package.module:attribute`."""

    def resolve(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        if name not in namespace:
            namespace[name] = pkgutil.resolve_name(names[name])
        return namespace[name]

    return resolve


def missing(module: ModuleType) -> list[str]:
    """The entries of a module's `NAMES` that the installed release does not have."""
    found = []
    for name in getattr(module, "NAMES", {}).values():
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            found.append(name)
    return found
