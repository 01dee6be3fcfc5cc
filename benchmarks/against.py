"""This checkout beside another one, step for step: `python -m benchmarks.denoisers --against CHECKOUT`.

Each runs in a process of its own, this file's `_serve`, which uses only accelshim's public names.
"""

from __future__ import annotations

import contextlib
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


def _serve(row: str, source: str, cache: str) -> None:
    import accelshim
    from benchmarks import workloads

    assert Path(accelshim.__file__).is_relative_to(source), f"{accelshim.__file__} hides {source}"
    case = workloads.build(row)
    accelshim.enable_accel(case.model, strict=True, cache_dir=cache)
    for _ in sys.stdin:
        case.step()
        print(f"\n{_DONE}", end="", flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
