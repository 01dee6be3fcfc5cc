"""What is measured of one row. Each function here is run in a process of its own, and returns plain data."""

from __future__ import annotations

import datetime
import gc
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch.utils import flop_counter

from accelshim import accel_report
from accelshim.base.compare import relative_error
from accelshim.cli.contest import interleave, timed
from accelshim.compiler.targets import native
from accelshim.compiler.targets.native.platforms import return_free_memory
from benchmarks import machine, workloads
from benchmarks.contenders import CONTENDERS, ON_OTHER_TARGETS, Step, in_fp32

_PROC = Path("/proc/self")
_SMALL_STEPS = 10  # so that a turn of the small row lasts about as long as one of the large


def start(row: str, name: str, cache: Path) -> dict[str, Any]:
    """Set-up plus the first call, a later call, and the process's peak memory from the loaded model on."""
    case = workloads.build(row)
    for weight in case.model.parameters():
        weight.sum()  # a checkpoint is mapped lazily, and paging it in is nobody's cost
    gc.collect()
    return_free_memory()  # or what building the model left behind would hide what a contender adds
    if _PROC.exists():
        (_PROC / "clear_refs").write_text("5")  # restarts the high-water mark
    step, _, first = _first_call(case, row, name, cache)
    later = timed(step)[1]
    peak = re.search(r"VmHWM:\s*(\d+) kB", (_PROC / "status").read_text()) if _PROC.exists() else None
    return {"first_seconds": first, "later_seconds": later, "peak_mb": int(peak[1]) / 1024 if peak else None}


def fill_cache(row: str, name: str, cache: Path) -> None:
    _first_call(workloads.build(row), row, name, cache)


def contest(row: str, caches: dict[str, Path], rounds: int) -> dict[str, Any]:
    """Interleave the contenders named in `caches` with fp32 eager, and measure the machine before and after."""
    case = workloads.build(row)
    baseline = in_fp32(case)
    reference, gflop = _counted(baseline.step)

    steps: dict[str, Step] = {"eager": baseline.step}
    found: dict[str, dict[str, Any]] = {"eager": {"error": 0.0}}
    if baseline is not case:
        steps["eager-half"] = case.step
        found["eager-half"] = {"error": relative_error(case.step(), reference)}
    for name, cache in caches.items():
        try:
            step, output, _ = _first_call(case, row, name, cache)
        except Exception as error:  # one contender's failure must not cost the others' figures
            found[name] = {"failed": f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]}
            print(f"  {name} failed: {found[name]['failed']}", file=sys.stderr)
        else:
            steps[name] = step
            found[name] = {"error": relative_error(output, reference)}

    growth: dict[str, Any] = {}
    if row in workloads.LARGE and "accelshim" in steps:
        small = workloads.build(growth.setdefault("of", row.removesuffix("-10x")))
        growth["arithmetic"] = gflop / _counted(small.step)[1]
        small_step, *_ = _first_call(small, growth["of"], "accelshim", caches["accelshim"])
        steps["small"] = lambda: [small_step() for _ in range(_SMALL_STEPS)][-1]

    peak_before = machine.fma_peak()
    timings = interleave(steps, rounds)
    if growth:
        growth["time"] = [ratio * _SMALL_STEPS for ratio in timings.pop("small").speed_ups(timings["accelshim"])]
    run = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    for name, timing in timings.items():
        found[name] |= {"seconds": timing.rounds, "speed_ups": timing.speed_ups(timings["eager"]), "run": run}
    result = {
        "gflop": gflop,
        "growth": growth,
        "fma_peak_gflops": max(peak_before, machine.fma_peak()),
        "read_gb_per_s": machine.read_bandwidth(),
        "contenders": found,
    }
    if "accelshim" in steps:
        report = accel_report(steps["accelshim"].__self__.model).to_dict()  # type: ignore[attr-defined]
        result |= {name: report[name] for name in ("compiled_share", "library_kernels")}
        result |= _by_kernel(steps["accelshim"])
    return result


def _first_call(case: workloads.Case, row: str, name: str, cache: Path) -> tuple[Step, torch.Tensor, float]:
    step, set_up = timed(lambda: (CONTENDERS | ON_OTHER_TARGETS)[name](case, row, cache))
    output, first = timed(step)
    return step, output, set_up + first


def _counted(step: Step) -> tuple[torch.Tensor, float]:
    """An eager step's result, and its GFLOP."""
    attention = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    with flop_counter.FlopCounterMode(display=False, custom_mapping=attention) as counter:
        result = step()
    return result, counter.get_total_flops() / 1e9


def _attention_flops(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> int:
    return flop_counter.sdpa_flop_count(query, key, value)


def _by_kernel(step: Step) -> dict[str, dict[str, float]]:
    with native.profile() as profile:
        seconds = timed(step)[1]
    return {
        "kernel_seconds": {**profile.seconds, "outside kernels": seconds - sum(profile.seconds.values())},
        "kernel_gflop": {kind: flops / 1e9 for kind, flops in profile.flops.items()},
    }
