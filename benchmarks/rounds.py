"""Contenders timed in turns, and what their rounds show."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

EAGER, OURS = "eager", "accelshim"
Timer = Callable[[], float]  # takes one turn, and gives its seconds
Rounds = Sequence[float | None]  # None for a round that was sat out

_SETTLE_SECONDS = 0.02  # a thread pool spins for a while after its work, and would slow the next contender's
_CONFIDENCE = 0.95


class Stopwatch:
    """A timer of `step`, which keeps its last result."""

    def __init__(self, step: Callable[[], Any]) -> None:
        self.step, self.result = step, None

    def __call__(self) -> float:
        start = time.perf_counter()
        self.result = self.step()
        return time.perf_counter() - start


def in_turns(timers: Mapping[str, Timer], rounds: int, fewer: Mapping[str, int] | None = None) -> dict[str, Rounds]:
    """Each takes one turn a round, the order rotating. Those in `fewer` take that many, spread over the rounds."""
    counts = {who: min((fewer or {}).get(who, rounds), rounds) for who in timers}
    taken = {who: {(2 * turn + 1) * rounds // (2 * count) for turn in range(count)} for who, count in counts.items()}
    seconds: dict[str, list[float | None]] = {who: [None] * rounds for who in timers}
    for turn in range(rounds):
        names = [who for who in timers if turn in taken[who]]
        for who in names[turn % len(names) :] + names[: turn % len(names)]:
            time.sleep(_SETTLE_SECONDS)
            seconds[who][turn] = timers[who]()
    return dict(seconds)


def ratios(theirs: Rounds, ours: Rounds) -> list[float]:
    """Round by round, so that a machine whose speed drifts moves both sides of a ratio together."""
    return [one / other for one, other in zip(theirs, ours, strict=True) if one is not None and other is not None]


class Estimate(NamedTuple):
    """A median with its 95% confidence interval. Five samples or fewer give none, and have their range instead."""

    median: float
    low: float
    high: float
    is_confident: bool

    @classmethod
    def of(cls, samples: Sequence[float]) -> Estimate:
        """The sign test's interval, which assumes nothing about the shape of the noise."""
        ordered, count = sorted(samples), len(samples)

        def chance_of_a_miss(dropped: int) -> float:
            return 2 * sum(math.comb(count, below) for below in range(dropped + 1)) / 2**count

        enough = [dropped for dropped in range(count // 2) if chance_of_a_miss(dropped) <= 1 - _CONFIDENCE]
        dropped = max(enough, default=0)
        return cls(statistics.median(ordered), ordered[dropped], ordered[-1 - dropped], bool(enough))

    def text(self, form: str = ".2f") -> str:
        between = " to " if self.low < 0 else "-"
        interval = f"{self.low:{form}}{between}{self.high:{form}}"
        return f"{self.median:{form}} " + (f"({interval})" if self.is_confident else f"[{interval}]")


def speed_ups(seconds: Mapping[str, Rounds]) -> dict[str, Estimate]:
    """Our speed over that of each other contender."""
    return {who: Estimate.of(ratios(theirs, seconds[OURS])) for who, theirs in seconds.items() if who != OURS}
