"""Time by region."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import statistics
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from accelshim.devices import synchronize
from accelshim.dispatch.observe import RegionCall, observing


class _Span(NamedTuple):
    where: str
    thread: int
    start: float
    seconds: float


class Profile:
    """What `profile` recorded. `print` shows it as a table."""

    def __init__(self) -> None:
        self._spans: list[_Span] = []
        self._start = time.perf_counter()
        self._end: float | None = None

    def _time(self, call: RegionCall) -> Any:
        # An accelerator is asynchronous, so synchronize before and after the call.
        arguments = (*call.args, *call.kwargs.values())
        places = {item.device for item in arguments if isinstance(item, torch.Tensor) and not item.is_cpu}
        for place in places:
            synchronize(place)
        start = time.perf_counter()
        result = call.run()
        for place in places:
            synchronize(place)
        self._spans.append(_Span(call.where, threading.get_native_id(), start, time.perf_counter() - start))
        return result

    @property
    def seconds(self) -> dict[str, list[float]]:
        """For each region, how long each of its calls took. The region that took longest in all comes first."""
        times = collections.defaultdict(list)
        for span in self._spans[:]:
            times[span.where].append(span.seconds)
        return dict(sorted(times.items(), key=lambda item: -sum(item[1])))

    def __str__(self) -> str:
        regions = self.seconds
        if not regions:
            return "No compiled region ran. accel_report says why a call stayed eager."
        elapsed = (self._end or time.perf_counter()) - self._start
        width = max(map(len, ("region", *regions)))
        lines = [f"{'region':{width}}  calls  total ms  median ms  share"]
        for where, times in regions.items():
            total, median = sum(times), statistics.median(times)
            lines.append(
                f"{where:{width}} {len(times):6} {total * 1e3:9.2f} {median * 1e3:10.3f} {total / elapsed:6.1%}"
            )
        inside = sum(map(sum, regions.values()))
        return "\n".join([*lines, f"{inside * 1e3:.2f} ms in compiled regions, of {elapsed * 1e3:.2f} ms elapsed"])

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a file that Perfetto and chrome://tracing open, with a row for each thread."""
        events = [
            {"name": where, "ph": "X", "pid": os.getpid(), "tid": thread, "ts": (start - self._start) * 1e6}
            | {"dur": seconds * 1e6}
            for where, thread, start, seconds in self._spans[:]
        ]
        Path(path).expanduser().write_text(json.dumps({"traceEvents": events}), encoding="utf-8")


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Time every compiled region that runs inside the block, in any thread."""
    result = Profile()
    try:
        with observing(result._time):
            yield result
    finally:
        result._end = time.perf_counter()
