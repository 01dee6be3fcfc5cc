"""This checkout beside another one, call for call: `--against CHECKOUT` of `denoisers`, `generate` and `calls`.

Each runs in a process of its own, this file's `_serve`, which uses only accelshim's public names.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

_ROOT = Path(__file__).parents[1]
_DONE = "step done\n"


@contextlib.contextmanager
def stepper(checkout: Path, row: str, cache: Path, **variables: str) -> Iterator[Callable[[], None]]:
    """A function that runs one step of `row`, already compiled, on the accelshim of `checkout`."""
    source = checkout.resolve() / "src"
    command = [sys.executable, "-m", __name__, row, str(source), str(cache.resolve())]
    environment = os.environ | {"PYTHONPATH": str(source)} | variables
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=_ROOT, env=environment, text=True, **pipes) as process:

        def step() -> None:
            print(file=process.stdin, flush=True)
            if _DONE not in process.stdout:  # reads up to that line
                raise RuntimeError(f"the process for {checkout} ended with status {process.wait()}")

        step()
        step()
        yield step


def compare(row: str, checkout: Path, cache: Path, rounds: int) -> str:
    """One line on `row`: a workload's name, or that of a row of another benchmark, such as `calls:chat`."""
    from accelshim.cli.contest import interleave
    from benchmarks.publish import spread_of

    with (
        stepper(checkout, row, cache / "that-checkout") as theirs,
        stepper(_ROOT, row, cache / "this-checkout") as ours,
    ):
        that, this = interleave({"that": theirs, "this": ours}, rounds).values()
    ratio = spread_of(this.speed_ups(that))
    return f"{row}: {this.median:.3f} s here, {that.median:.3f} s in {checkout}: {ratio} as fast here"


def _serve(row: str, source: str, cache: str) -> None:
    import accelshim

    assert Path(accelshim.__file__).is_relative_to(source), f"{accelshim.__file__} hides {source}"
    if ":" in row:
        benchmark, name = row.split(":")
        model, step = importlib.import_module(f"benchmarks.{benchmark}").model_and_call(name)
    else:
        case = importlib.import_module("benchmarks.workloads").build(row)
        model, step = case.model, case.step
    accelshim.enable_accel(model, strict=True, cache_dir=cache)
    for _ in sys.stdin:
        step()
        print(f"\n{_DONE}", end="", flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
