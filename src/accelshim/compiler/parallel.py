"""Building the regions of a model side by side.

A region's inputs are known only once the one before it has run. So within `warmup`, whose results nobody keeps, a
region that needs a build runs on the `torch` target for now, and all of them are built when the model's call ends.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor

from accelshim.compiler.capture.step import current, setting

_MOST_THREADS = 8


class DeferredError(Exception):
    """Raised in place of a build."""


@dataclasses.dataclass(frozen=True)
class Job:
    measure: Callable[[], None]  # the part of the build that needs the machine to itself
    load: Callable[[], object]


def warming_up() -> contextlib.AbstractContextManager[bool]:
    """This thread is warming up: it may always compile, and its results need not be the same bits as later ones."""
    return setting("warming_up", True)


@contextlib.contextmanager
def gathering() -> Iterator[None]:
    """In a warm-up, builds in this block become jobs, which are done at its end."""
    if not current.warming_up or current.jobs is not None:
        yield
        return
    jobs: dict[Hashable, Job] = {}
    with setting("jobs", jobs):
        yield
    for job in jobs.values():
        job.measure()
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS), "accelshim-build")
    try:
        list(pool.map(_load, jobs.values()))
    finally:
        pool.shutdown(cancel_futures=True)


def _load(job: Job) -> None:
    with warming_up():
        job.load()
