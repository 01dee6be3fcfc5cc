"""Which sizes and numbers a trace takes as run-time values rather than as constants."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable
from typing import Any

import torch

from accelshim.compiler.capture.guards import Change

# The pattern for all that is in a call's arguments. Dynamo reads the items of a dict's subclass through a call.
ARGUMENTS = r"(dict\.__getitem__\()*L\['(kw)?args'\]"


@dataclasses.dataclass(frozen=True)
class Variables:
    """By Dynamo's names, such as `L['args'][0]`. A pattern matches the start of a name."""

    sizes: tuple[str, ...] = ()  # patterns, for tensors and ints; with `:n` at its end, for dimension n alone
    floats: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()  # patterns, for tensors but not ints

    @classmethod
    def of_arguments(cls, args: Any, kwargs: Any) -> Variables:
        """Every size in a call's arguments: those of its tensors, and the ints of a `torch.Size`.

        The trace itself makes a constant of each size that must equal a weight's, such as a width or a channel count.
        """
        named = {f"L['args'][{index}]": value for index, value in enumerate(args)}
        named |= {f"L['kwargs'][{name!r}]": value for name, value in kwargs.items() if name.isidentifier()}
        shapes = sorted(re.escape(name) for name, value in named.items() if type(value) is torch.Size)
        return cls(tuple(shapes), tensors=(ARGUMENTS,))

    def __or__(self, other: Variables) -> Variables:
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Variables(*(tuple(sorted({*ours, *theirs})) for ours, theirs in pairs))

    def widened(self, changes: Iterable[Change], *, sizes: bool, floats: bool) -> Variables:
        """Add what the failed guards show to vary. If one size or int of an argument changed, all become variables."""
        patterns, names = set(), set()
        for guard, _ in changes:
            is_symbolic = guard.varies == "size" and any(re.match(pattern, guard.source) for pattern in self.tensors)
            if sizes and guard.varies in ("size", "int") and not is_symbolic:  # a size of 1 is a constant anyway
                patterns.add(ARGUMENTS if re.match(ARGUMENTS, guard.source) else re.escape(guard.source) + "$")
            if floats and guard.varies in ("float", "int"):  # a scale of 1 is often followed by 0.5
                names.add(guard.source)
        return self | Variables(tuple(p for p in patterns if not re.search("[ ,]", p)), tuple(names))
