"""Choices that depend on a size which is known only at run time.

Where such a choice matters, planning asks `at_most`. The program is then planned once for each answer, and the binary
holds all those plans, each with the conditions under which it runs.
"""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from accelshim.compiler.program.polynomial import content, divides, is_symbolic

T = TypeVar("T")


class _Case:
    """One run of the planner. It gives the `answers` that it was made with, and after those, that a size is large."""

    def __init__(self, answers: list[bool]) -> None:
        self.answers = answers
        self.conditions: list[str] = []
        self._asked: list[tuple[Any, int, bool]] = []

    def at_most(self, size: Any, limit: int) -> bool:
        size, limit = size // content(size), limit // content(size)
        least, most = 1, math.inf
        for other, bound, is_small in self._asked:
            if is_small and divides(size, other):
                most = min(most, bound)
            elif not is_small and divides(other, size):
                least = max(least, bound + 1)
        if most <= limit or least > limit:
            return most <= limit
        if len(self._asked) == len(self.answers):
            self.answers.append(False)
        answer = self.answers[len(self._asked)]
        self._asked.append((size, limit, answer))
        self.conditions.append(f"{size} {'<=' if answer else '>'} {limit}")
        return answer


_CASE: contextvars.ContextVar[_Case | None] = contextvars.ContextVar("native case", default=None)


def at_most(size: Any, limit: int) -> bool:
    """Whether a size, or a product of sizes, is at most `limit`. Outside `every_case`, a symbolic one is large."""
    if not is_symbolic(size):
        return size <= limit
    return (case := _CASE.get()) is not None and case.at_most(size, limit)


def assume_at_least(size: Any, least: int) -> None:
    """Keep this plan from running where a symbolic size is less. Such a call gets a build for its own sizes."""
    if (case := _CASE.get()) is not None and (condition := f"{size} >= {least}") not in case.conditions:
        case.conditions.append(condition)


def every_case(plan: Callable[[], T]) -> Iterator[tuple[list[str], T]]:
    """Call `plan` for each set of answers that sizes can give, large sizes first. Yields the conditions with it."""
    pending: list[list[bool]] = [[]]
    while pending:
        given = pending.pop()
        token = _CASE.set(case := _Case(list(given)))
        try:
            result = plan()
        finally:
            _CASE.reset(token)
        pending += ([*case.answers[:number], True] for number in range(len(given), len(case.answers)))
        yield case.conditions, result
