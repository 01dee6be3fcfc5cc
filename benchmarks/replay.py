"""A model of many cores: replays the tasks that a rehearsal has logged, on a machine with stated costs."""

from __future__ import annotations

import ctypes
import heapq
from typing import NamedTuple

from accelshim.compiler.targets.native.declarations import CONSTANTS
from accelshim.compiler.targets.native.running.profiling import NativeCall

_STEP, _BESIDE, _PHASE, _TASK = (CONSTANTS[f"AS_{name}"] for name in ("STEP", "STEP_BESIDE", "PHASE", "TASK"))
_MOST_ENTRIES = 1 << 20
_STALL = 1.5


class Machine(NamedTuple):
    threads: int
    bytes_per_second: float

    @property
    def barrier(self) -> float:
        """The seconds that it takes to hand out a phase's tasks, and to learn that they are done."""
        return 0 if self.threads == 1 else 1e-6 + 0.125e-6 * self.threads

    @property
    def entry(self) -> float:
        """The seconds that it takes to enter and leave the thread pool."""
        return 5 * self.barrier


class Phase(NamedTuple):
    """`before` is the leader's time alone. Each task is its seconds and its bytes."""

    before: float
    tasks: list[tuple[float, int]]


class Step(NamedTuple):
    is_beside: bool  # it may run at the same time as the step before it
    phases: list[Phase]


class _Entry(ctypes.Structure):
    _fields_ = (("kind", ctypes.c_int64), ("bytes", ctypes.c_int64), ("seconds", ctypes.c_double))


_entries = (_Entry * _MOST_ENTRIES)()


def record(call: NativeCall, threads: int) -> list[Step]:
    """Runs it on this thread, cut up for that many. The first step is what comes before the plan's own."""
    log = (ctypes.c_int64 * 3)(ctypes.addressof(_entries), _MOST_ENTRIES, 0)
    if call.rehearse(threads, log) or log[2] > _MOST_ENTRIES:
        raise RuntimeError("A native call failed, or has more tasks than the log holds.")
    steps = [Step(False, [])]
    for entry in _entries[: log[2]]:
        if entry.kind == _TASK:
            steps[-1].phases[-1].tasks.append((entry.seconds, entry.bytes))
            continue
        steps[-1].phases.append(Phase(entry.seconds, []))
        if entry.kind != _PHASE:
            steps.append(Step(entry.kind == _BESIDE, []))
    return steps[:-1]


def without_stalls(steps: list[Step], again: list[Step]) -> list[Step]:
    """A shared machine stops for milliseconds at times, and in a replay every thread would wait for that one task.

    So a time that is far above the same one of a second rehearsal gives way to that.
    """

    def steady(seconds: float, other: float) -> float:
        return other if seconds > _STALL * other else seconds

    def phase(first: Phase, second: Phase) -> Phase:
        pairs = zip(first.tasks, second.tasks, strict=True)
        return Phase(steady(first.before, second.before), [(steady(a, b), size) for (a, size), (b, _) in pairs])

    pairs = zip(steps, again, strict=True)
    return [Step(first.is_beside, list(map(phase, first.phases, second.phases))) for first, second in pairs]


def replay(steps: list[Step], machine: Machine) -> list[float]:
    """The seconds that each step adds. A task goes to the thread that is free first, as it does in a real team."""
    free, start, end, added = [0.0] * machine.threads, 0.0, machine.entry, []
    for step in steps:
        clock = start = start if step.is_beside else end
        for phase in step.phases:
            clock = _after(phase.tasks, clock + phase.before, free, machine)
        added.append(max(clock - end, 0))
        end = max(end, clock)
    return [added[0] + machine.entry, *added[1:]]


def _after(tasks: list[tuple[float, int]], start: float, free: list[float], machine: Machine) -> float:
    """When a phase ends. Its threads have equal shares of the bandwidth, and no task is quicker than it was alone."""
    share, end = machine.bytes_per_second / (min(machine.threads, len(tasks)) or 1), start
    for seconds, size in tasks:
        done = max(free[0], start) + max(seconds, size / share)
        heapq.heapreplace(free, done)
        end = max(end, done)
    return end + machine.barrier * (len(tasks) > 1)
