"""Prints a short script's whole wait, from `import accelshim` to its last result.

    python -m benchmarks.first_run

Each run is a new process: stock, then an empty cache, then the cache that this has filled. One more run on an empty
cache is sampled, to show where the time goes.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import itertools
import signal
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from typing import Any

from benchmarks.first_run_scripts import SCRIPTS
from benchmarks.processes import in_fresh_process
from benchmarks.rounds import EAGER, OURS, Estimate, ratios
from benchmarks.settings import Settings, positive

# A newcomer has none of these. Where they are installed, loading a model imports parts of torch that we would pay for.
_OPTIONAL = ("torchao", "peft", "bitsandbytes", "compressed_tensors", "jax")
# A sample counts for the first part that has a file on its stack.
_PARTS = {
    "Imports": ("importlib._bootstrap",),
    "Dynamo": ("_dynamo/convert_frame",),
    "Kernels": ("native/running/runtime",),
    "Planning": ("compiler/loading", "step/join"),
    "Lowering": ("compiler/backend",),
    "Guards": ("compiler/capture/", "dispatch/guard_checker", "dispatch/dispatcher"),
    "The rest": ("",),
}


@contextlib.contextmanager
def _sampled(seconds: dict[str, float]) -> Iterator[None]:
    """Python runs a handler only between two instructions, so a sample stands for all the time since the last."""
    last = time.perf_counter()

    def sample(_: int, frame: Any) -> None:
        nonlocal last
        files = " ".join({each.f_code.co_filename for each, _ in traceback.walk_stack(frame)})
        part = next(part for part, names in _PARTS.items() if any(name in files for name in names))
        seconds[part] += -last + (last := time.perf_counter())

    signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def run(name: str, cache: str | None, is_sampled: bool = False) -> Any:
    """The seconds of each request, the first with `import accelshim`; or if it is sampled, those of each part."""
    sys.modules.update(dict.fromkeys(_OPTIONAL))  # type: ignore[arg-type]
    model, requests = SCRIPTS[name]()
    parts: dict[str, float] = collections.defaultdict(float)
    marks = [time.perf_counter()]
    with _sampled(parts) if is_sampled else contextlib.nullcontext():
        if cache is not None:
            from accelshim import enable_accel

            enable_accel(model, strict=True, cache_dir=cache)
        for request in requests:
            request()
            marks.append(time.perf_counter())
    if cache is not None:
        from accelshim import accel_report

        assert accel_report(model).to_dict()["compiled_calls"]
    return dict(parts) if is_sampled else [end - start for start, end in itertools.pairwise(marks)]


def _runs(name: str, rounds: int) -> dict[str, list[list[float]]]:
    found = collections.defaultdict(list)
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            for kind, folder in (("stock", None), ("empty", cache), ("used", cache)):
                found[kind].append(in_fresh_process(run, name, folder))
    return found


def _totals(runs: dict[str, list[list[float]]]) -> list[list[float]]:
    return [list(map(sum, runs[kind])) for kind in ("stock", "empty", "used")]


def measure(name: str, settings: Settings, rounds: int) -> dict[str, Any]:
    """As a row of the table."""
    stock, empty, used = _totals(_runs(name, rounds))
    return {"seconds": {EAGER: stock, OURS: empty}, "later_seconds": used, "later_runs": ratios(stock, used)}


def _report(name: str, rounds: int) -> str:
    stock, *ours = _totals(runs := _runs(name, rounds))
    first, later = (Estimate.of(ratios(stock, each)).text() for each in ours)
    lines = [str(SCRIPTS[name].__doc__), f"Stock {statistics.median(stock):.1f} s; empty cache {first}; used {later}"]
    empty, used = (map(statistics.median, zip(*runs[kind], strict=True)) for kind in ("empty", "used"))
    if delays := [cold - warm for cold, warm in zip(empty, used, strict=True)][1:]:
        lines.append(f"A later request's longest delay on an empty cache: {max(delays):.2f} s")
    with tempfile.TemporaryDirectory() as cache:
        parts = in_fresh_process(run, name, cache, True)
    lines.append("Seconds on an empty cache: " + ", ".join(f"{part} {parts.get(part, 0):.1f}" for part in _PARTS))
    return "\n  ".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=SCRIPTS, default=list(SCRIPTS))
    parser.add_argument("--rounds", type=positive, default=3)
    args = parser.parse_args()
    for name in args.rows:
        print(_report(name, args.rounds), flush=True)


if __name__ == "__main__":
    main()
