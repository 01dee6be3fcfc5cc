"""Skipping what an older release lacks."""

import importlib.metadata

import pytest
from packaging.version import Version


def older_than(library, release):
    return Version(importlib.metadata.version(library)).release < Version(release).release


def needs(library, release, lack):
    """A mark. `release` is the first on which the test is known to pass, and `lack` is what earlier ones lack."""
    return pytest.mark.skipif(older_than(library, release), reason=f"before {library} {release}: {lack}")
