"""Where one call of an enabled model spends its time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from accelshim.compiler.targets import native
from benchmarks.rounds import Stopwatch

OUTSIDE = "outside kernels"


def by_kind(call: Callable[[], Any]) -> dict[str, float]:
    """Seconds in each kind of kernel, and the rest of the same call."""
    with native.profile() as profile:
        seconds = Stopwatch(call)()
    return {**profile.seconds, OUTSIDE: seconds - sum(profile.seconds.values())}


def int8_rate(call: Callable[[], Any]) -> float:
    """GOP/s of the matmuls that are done in int8."""
    with native.profile() as profile:
        call()
    steps = [step for step in profile.steps if step.kind == "matmul" and "int8" in step.label]
    return sum(step.flops for step in steps) / sum(step.seconds for step in steps) / 1e9
