"""Time by step and by kind of kernel, for benchmarks and for tuning."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple


class StepTime(NamedTuple):
    label: str
    seconds: float
    flops: int

    @property
    def kind(self) -> str:
        """matmul, conv, attention, group_norm, rows, elementwise, reduction, copy, index, sort, unpack or torch."""
        return self.label.partition(" ")[0]


class NativeCall(NamedTuple):
    """One that is about to run. The functions are `as_run` and `as_rehearse` of kernels.h, from `threads` on."""

    key: Hashable  # equal for calls that do the same work
    labels: list[str]
    run: Callable[..., int]
    rehearse: Callable[..., int]


@dataclasses.dataclass
class Profile:
    instead: Callable[[NativeCall], None] | None = None  # if set, it gets each call to make
    _runs: list[Iterable[StepTime]] = dataclasses.field(default_factory=list)

    def add(self, steps: Iterable[StepTime]) -> None:
        """They are gone through only when asked for, so a generator adds nothing to the time that is profiled."""
        self._runs.append(steps)

    @property
    def steps(self) -> list[StepTime]:
        self._runs = [steps := [step for run in self._runs for step in run]]
        return steps

    @property
    def seconds(self) -> dict[str, float]:
        return {kind: sum(step.seconds for step in steps) for kind, steps in self._by_kind().items()}

    @property
    def flops(self) -> dict[str, int]:
        """Of the plain algorithm, two to a multiply-add; 0 for kinds that are bound by memory."""
        return {kind: sum(step.flops for step in steps) for kind, steps in self._by_kind().items()}

    def _by_kind(self) -> dict[str, list[StepTime]]:
        kinds = collections.defaultdict(list)
        for step in self.steps:
            kinds[step.kind].append(step)
        return kinds


ACTIVE: contextvars.ContextVar[Profile | None] = contextvars.ContextVar("native profile", default=None)


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Time every step of the native programs that this thread runs inside the block."""
    token = ACTIVE.set(timings := Profile())
    try:
        yield timings
    finally:
        ACTIVE.reset(token)
