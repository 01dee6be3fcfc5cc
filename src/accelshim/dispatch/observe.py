"""Lets a debugging tool stand between the dispatcher and every compiled region call, in any thread."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from accelshim.base.options import Options


@dataclasses.dataclass(frozen=True)
class RegionCall:
    """`run()` makes the call compiled. `eager(*args, **kwargs)` runs the same region's own Python."""

    where: str
    module: torch.nn.Module
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    options: Options
    run: Callable[[], Any]
    eager: Callable[..., Any]


Observer = Callable[[RegionCall], Any]

# The dispatcher only tests this for emptiness, so tools cost nothing while they are off.
OBSERVERS: list[Observer] = []


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Have `observer` make each call: it must call `run()` once, and return the result."""
    OBSERVERS.append(observer)
    try:
        yield
    finally:
        OBSERVERS.remove(observer)


def run_observed(call: RegionCall) -> Any:
    """Make `call` through all observers, the latest innermost."""
    for observer in OBSERVERS[::-1]:
        call = dataclasses.replace(call, run=functools.partial(observer, call))
    return call.run()
