"""`make gpu`: the device tests on CUDA, then bf16 steps and `generate` beside eager and stock compiling.

It needs no network, and stops after ten minutes with what it has. It prints its tables. With no GPU it rehearses
everything on the CPU at tiny sizes.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch

from accelshim.cli.contest import Samples
from benchmarks.markdown import table
from benchmarks.rounds import Estimate

ROOT = Path(__file__).parents[1]
ROWS = ("sdxl", "generate", "flux2", "pixart")  # the longest compile first
CONTENDERS = ("stock", "accelshim")
_GPU_BYTES_A_JOB = 16 << 30  # the largest model, as it is built in float32


class Runner:
    """Runs each job in a new process, until the time is up. A job that fails costs no other its figures."""

    def __init__(self, device: str, tiny: bool, minutes: float, cache: Path) -> None:
        self.device, self.tiny, self.cache = device, tiny, cache
        self.deadline = time.monotonic() + 60 * minutes
        self.failures: list[str] = []

    def python(self, what: str, *arguments: str) -> str | None:
        """The last line that it prints, or None if it fails."""
        env = {**os.environ, "HF_HUB_OFFLINE": "1", "TESTED_DEVICE": self.device}
        began = time.monotonic()
        with (
            tempfile.TemporaryFile("w+", errors="replace") as out,
            tempfile.TemporaryFile("w+", errors="replace") as err,
        ):
            process = psutil.Popen([sys.executable, *arguments], cwd=ROOT, env=env, stdout=out, stderr=err)
            try:
                problem = "it failed" if process.wait(max(self.deadline - began, 0)) else None
            except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
                problem = "the time ran out"
                for each in [*process.children(recursive=True), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()
            out.seek(0), err.seek(0)
            printed, complaints = out.read(), err.read()
        print(f"{what}: {problem or 'done'} ({time.monotonic() - began:.0f} s)", flush=True)
        if problem is None:
            return printed.splitlines()[-1]
        print(complaints[-3000:], printed[-6000:], sep="\n", file=sys.stderr)
        self.failures.append(f"{what}: {problem}")
        return None

    def measure(self, row: str, job: str, state: str = "") -> dict[str, Any]:
        arguments = [row, job, self.device, str(self.cache / row), *["--tiny"] * self.tiny]
        return json.loads(self.python(f"{row}, {job} {state}".strip(), "-m", "benchmarks.gpu_rows", *arguments) or "{}")


def run(runner: Runner, rows: list[str], jobs: int) -> dict[Any, Any]:
    """Compiling is the host's work, so the tests and the cold starts run side by side. The rest runs alone."""
    with ThreadPoolExecutor(jobs) as pool:
        tests = pool.submit(
            runner.python, "device tests", "-m", "pytest", "-q", "-n", str(max(jobs // 2, 1)), "tests/gpu"
        )
        starts = [(row, name, "cold") for name in reversed(CONTENDERS) for row in rows]
        found: dict[Any, Any] = dict(zip(starts, pool.map(lambda job: runner.measure(*job), starts), strict=True))
    for row in rows:
        found[row] = runner.measure(row, "contest")
    for row in rows:
        found |= {(row, name, "warm"): runner.measure(row, name, "warm") for name in CONTENDERS}
    return found | {"tests": tests.result()}


def page(found: dict[Any, Any], runner: Runner, rows: list[str], jobs: int) -> str:
    steps, starts = [], []
    for row in rows:
        if found[row]:
            eager, stock, ours = (Samples(found[row]["seconds"][name]) for name in ("eager", *CONTENDERS))
            pairs = ((stock, eager), (ours, eager), (ours, stock))
            ratios = [Estimate.of(one.speed_ups(other)).text() for one, other in pairs]
            steps.append([row, f"{1000 * median(eager.rounds):.1f}", *ratios, *found[row]["agreement"].values()])
        cells = [found[row, name, state] for state in ("cold", "warm") for name in CONTENDERS]
        seconds = [f"{cell['seconds']:.1f}" if cell else "not run" for cell in cells]
        starts.append([row, *seconds, str(cells[-1].get("traces", ""))])
    where = torch.cuda.get_device_name() if runner.device == "cuda" else "the CPU, **not on a GPU**"
    sizes = "tiny sizes" if runner.tiny else "the released models' sizes, at 1024 px"
    versions = ", ".join(
        f"{name} {importlib.metadata.version(name)}" for name in ("torch", "diffusers", "transformers")
    )
    parts = [
        "# On a GPU",
        f"From `make gpu` on {where}, with {versions}. Random weights in bf16, at {sizes}.",
        f"Device tests: {found['tests'] or 'they did not pass'}.",
        "Stock is `compile_repeated_blocks`, and for `generate` the static cache. accelshim is on `inductor`. "
        "The three take turns in one process; a cell is the median ratio, with its interval.",
        table(
            ["Row", "Eager, ms", "Stock / eager", "accelshim / eager", "accelshim / stock"]
            + [f"{name}, against eager's output" for name in ("Stock", "accelshim")],
            steps,
        ),
        f"Seconds for set-up and the first call, in a new process. The cold starts ran {jobs} at a time.",
        table(["Row", "Stock, cold", "accelshim, cold", "Stock, warm", "accelshim, warm", "Our traces, warm"], starts),
        *(f"- Not measured: {failure}." for failure in runner.failures),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> int:
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--tiny", action="store_true", default=not has_gpu, help="the default with no GPU")
    parser.add_argument("--minutes", type=float, default=9.5, help="default: %(default)s")
    args = parser.parse_args()
    jobs = os.cpu_count() or 1
    if has_gpu:
        jobs = max(min(jobs // 2, torch.cuda.mem_get_info()[0] // _GPU_BYTES_A_JOB + 1), 1)
    with tempfile.TemporaryDirectory(prefix="accelshim-gpu-") as cache:
        runner = Runner("cuda" if has_gpu else "cpu", args.tiny, args.minutes, Path(cache))
        text = page(run(runner, args.rows, jobs), runner, args.rows, jobs)
    print(text)
    return bool(runner.failures)


if __name__ == "__main__":
    raise SystemExit(main())
