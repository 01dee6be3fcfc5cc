"""Which sizes and numbers a trace takes as run-time values rather than as constants."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable

from accelshim.compiler.capture.guards import Change

ARGUMENTS = r"L\['(kw)?args'\]"  # the pattern for all that is in a call's arguments


@dataclasses.dataclass(frozen=True)
class Variables:
    """By Dynamo's names, such as `L['args'][0]`. A pattern matches the start of a name."""

    sizes: tuple[str, ...] = ()  # patterns, for tensors and ints; with `:n` at its end, for dimension n alone
    floats: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()  # patterns, for tensors but not ints

    def __or__(self, other: Variables) -> Variables:
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Variables(*(tuple(sorted({*ours, *theirs})) for ours, theirs in pairs))

    def widened(self, changes: Iterable[Change], *, sizes: bool, floats: bool) -> Variables:
        """Add what the failed guards show to vary. If one size or int of an argument changed, all become variables."""
        patterns, names = set(), set()
        for guard, _ in changes:
            if sizes and guard.varies in ("size", "int"):
                patterns.add(ARGUMENTS if re.match(ARGUMENTS, guard.source) else re.escape(guard.source) + "$")
            if floats and guard.varies in ("float", "int"):  # a scale of 1 is often followed by 0.5
                names.add(guard.source)
        return self | Variables(tuple(p for p in patterns if not re.search("[ ,]", p)), tuple(names))
