"""Neighbouring steps that share no data run side by side, so that no thread idles while the first one ends."""

from __future__ import annotations

import itertools

from accelshim.compiler.targets.native.ir.steps import NativeStep, Step
from accelshim.compiler.targets.native.ir.views import Role


def pair_up(steps: list[Step]) -> None:
    """Two loops are left alone: handing one to another thread can take as long as running it."""
    for first, second in itertools.pairwise(steps):
        if isinstance(first, NativeStep) and isinstance(second, NativeStep) and not first.beside:
            second.beside = (first.flops != 0 or second.flops != 0) and _are_independent(first, second)


def _are_independent(first: NativeStep, second: NativeStep) -> bool:
    """The second must also leave the inputs alone, since it would not have run had the first one failed."""
    if any(buffer.role is Role.INPUT for buffer in second.writes):
        return False
    return set(first.writes).isdisjoint(second.buffers) and set(second.writes).isdisjoint(first.buffers)
