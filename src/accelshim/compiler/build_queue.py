"""Building the regions of a model side by side.

A region's inputs are known only once the one before it has run. So within `warmup`, whose results nobody keeps, a
region that needs a build queues it and runs on the `torch` target for now. The queue is run when the model's call ends.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

from accelshim.base.ledger import Flops
from accelshim.base.thread_state import PerThread

WARMING_UP = PerThread(False)  # such a thread may compile even where that is forbidden, and queues its builds
_MOST_THREADS = 8


class BuildQueue:
    def __init__(self) -> None:
        self._jobs: dict[Hashable, tuple[Callable[[], None], Callable[[], Flops]]] = {}
        self._calls: list[Hashable] = []

    def put(self, key: Hashable, tune: Callable[[], None], build: Callable[[], Flops]) -> None:
        """`tune` is the part of the work that times kernels, and so needs the machine to itself."""
        self._jobs.setdefault(key, (tune, build))
        self._calls.append(key)

    def run(self) -> list[Flops]:
        """Build everything. Returns, for each `put`, the arithmetic of the built program, for the report."""
        for tune, _ in self._jobs.values():
            tune()
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "accelshim-build")
        try:
            built = dict(zip(self._jobs, pool.map(_build, [build for _, build in self._jobs.values()]), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)
        return [built[key] for key in self._calls]


def _build(build: Callable[[], Flops]) -> Flops:
    with WARMING_UP.set_to(True):
        return build()
