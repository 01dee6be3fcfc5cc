"""This checkout beside another one, call for call: `python -m benchmarks --against CHECKOUT`.

Each runs in a process of its own, this file's `_serve`, on this checkout's rows.
"""

from __future__ import annotations

import contextlib
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import rows
from benchmarks.rounds import Estimate, Stopwatch, in_turns, ratios
from benchmarks.settings import Settings

MODULES = ("steps", "decoding")  # those of the rows that can be compared
_ROOT = Path(__file__).parents[1]
_DONE = "step done\n"


@contextlib.contextmanager
def stepper(checkout: Path, row: str, cache: Path, files: Path) -> Iterator[Callable[[], None]]:
    """A function that runs one step of `row`, already compiled, on the accelshim of `checkout`."""
    source = checkout.resolve() / "src"
    command = [sys.executable, "-m", __name__, row, str(source), str(cache), str(files)]
    environment = os.environ | {"PYTHONPATH": str(source)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=_ROOT, env=environment, text=True, **pipes) as process:

        def step() -> None:
            print(file=process.stdin, flush=True)
            if _DONE not in process.stdout:  # reads up to that line
                raise RuntimeError(f"the process for {checkout} ended with status {process.wait()}")

        step()
        yield step


def compare(row: str, checkout: Path, settings: Settings, rounds: int) -> str:
    with (
        stepper(checkout, row, settings.cache / "that-checkout", settings.files) as theirs,
        stepper(_ROOT, row, settings.cache / "this-checkout", settings.files) as ours,
    ):
        that, this = in_turns({"that": Stopwatch(theirs), "this": Stopwatch(ours)}, rounds).values()
    times = f"{statistics.median(this):.3f} s here, {statistics.median(that):.3f} s in {checkout}"
    return f"{row}: {times}: {Estimate.of(ratios(that, this)).text()} times as fast here"


def _serve(row: str, source: str, cache: str, files: str) -> None:
    import accelshim

    assert Path(accelshim.__file__).is_relative_to(source), f"{accelshim.__file__} hides {source}"
    step = rows.named(row).call("enabled", Settings(Path(cache), Path(files)))
    for _ in sys.stdin:
        step()
        print(f"\n{_DONE}", end="", flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
