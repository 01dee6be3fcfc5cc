"""How much of our lead over eager is left beside one busy process for each core."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from accelshim.cli.contest import twin
from benchmarks import smollm2, steps, workloads
from benchmarks.rounds import EAGER, OURS, Stopwatch, Timer, in_turns, ratios
from benchmarks.settings import Settings

_NEW_TOKENS = 16
_SPREAD_SECONDS = 0.1  # for the scheduler to give each process a core
# It also ends by itself if its parent is killed.
_SPIN = """
import os, sys
print(flush=True)
while os.getppid() == int(sys.argv[1]):
    sum(range(100_000))
"""


@contextlib.contextmanager
def busy_processes(count: int) -> Iterator[list[subprocess.Popen[bytes]]]:
    with contextlib.ExitStack() as stack:
        processes = []
        for _ in range(count):
            command = [sys.executable, "-S", "-c", _SPIN, str(os.getpid())]
            processes.append(process := stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            stack.callback(process.kill)
            process.stdout.readline()
        time.sleep(_SPREAD_SECONDS)
        yield processes


def _while_busy(timer: Timer) -> float:
    with busy_processes(torch.get_num_threads()):
        return timer()


def _calls(name: str, settings: Settings) -> dict[str, Callable[[], Any]]:
    if name == "bf16":
        stock = smollm2.load("bfloat16")
        models = {EAGER: stock, OURS: smollm2.ours(twin(stock), settings)}
        return {who: smollm2.call(model, _NEW_TOKENS) for who, model in models.items()}
    case = workloads.build(name)
    return {EAGER: case.step, OURS: steps.ours(case, settings).step}


def measure(name: str, settings: Settings, rounds: int) -> dict[str, Any]:
    """Each round has both contenders on quiet cores, and both on busy ones."""
    watches = {who: Stopwatch(call) for who, call in _calls(name, settings).items()}
    watches[EAGER]()
    timers = {f"busy {who}": functools.partial(_while_busy, watch) for who, watch in watches.items()}
    seconds = in_turns(watches | timers, rounds)
    quiet, busy = ({who: seconds[f"{prefix}{who}"] for who in watches} for prefix in ("", "busy "))
    leads = [ratios(each[EAGER], each[OURS]) for each in (busy, quiet)]
    return {"seconds": busy, "quiet_seconds": quiet, "lead_kept": ratios(*leads)}
