"""Counts the arithmetic that a model does outside compiled regions, for the shares in the report.

Counting sends every torch call through Python. So few calls are counted, and they stand for the others of their size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from accelshim.compiler.arithmetic import of_call

_FIRST_READINGS = 6
_CALLS_PER_READING = 200  # after those
_MOST_READINGS = 64


class Meter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.eager = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.eager += of_call(getattr(func, "__name__", ""), [*args, *(kwargs or {}).values()], result)
        return result


class _Reading(NamedTuple):
    route: object
    compiled: int
    eager: int


class Readings:
    """One model's metered calls, by the number of elements in the call's first tensor."""

    def __init__(self) -> None:
        self._by_size: dict[int, _Reading] = {}
        self._valid: set[int] = set()  # the sizes whose latest call took the route of their reading
        self._credit = _FIRST_READINGS * _CALLS_PER_READING

    def meter_for(self, size: int) -> Meter | None:
        """A meter, if the call that is about to start should be counted."""
        if self._credit < _FIRST_READINGS * _CALLS_PER_READING:
            self._credit += 1
        if size in self._valid or self._credit < _CALLS_PER_READING:
            return None
        self._credit -= _CALLS_PER_READING
        return Meter()

    def eager_flops(self, size: int, meter: Meter | None, route: object, compiled: int) -> int:
        """For a call that has ended, with `compiled` operations compiled. `route` changes with what runs eager."""
        if meter is not None:
            if len(self._by_size) >= _MOST_READINGS:
                self._by_size, self._valid = {}, set()
            self._by_size = {**self._by_size, size: _Reading(route, compiled, meter.eager)}
            self._valid.add(size)
            return meter.eager
        if not (readings := self._by_size):
            return 0
        nearest = size if size in readings else min(readings, key=lambda known: abs(known - size))
        reading, scale = readings[nearest], (size or 1) / (nearest or 1)
        if reading.route == route:
            return int(reading.eager * scale)
        self._valid.discard(size)
        return max(0, int((reading.compiled + reading.eager) * scale) - compiled)  # the sum is the same either way
