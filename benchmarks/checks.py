"""The share of a step that goes to checking that nothing has changed: python -m benchmarks.checks [ROW ...]

It is timed inside real steps, where the kernels have pushed the checks' code and data out of the CPU's caches.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from accelshim import enable_accel
from accelshim.dispatch import dispatcher, partition, torch_state
from benchmarks import workloads

_ROUNDS = 7
_spent = [0.0]


def _counted(function: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*args: Any) -> Any:
        start = time.perf_counter()
        result = function(*args)
        _spent[0] += time.perf_counter() - start
        return result

    return timed


def share(row: str) -> float:
    case = workloads.build(row)
    enable_accel(case.model, strict=True)
    shares = []
    for _ in range(2 + _ROUNDS):
        _spent[0], start = 0.0, time.perf_counter()
        case.step()
        shares.append(_spent[0] / (time.perf_counter() - start))
    return statistics.median(shares[-_ROUNDS:])


if __name__ == "__main__":
    for owner, name in ((dispatcher.Dispatcher, "find"), (torch_state, "why_eager"), (partition.Partition, "update")):
        setattr(owner, name, _counted(getattr(owner, name)))
    for row in sys.argv[1:] or workloads.GOALS:
        print(f"{row}: {share(row):.2%}", flush=True)
