"""One call of a workload, beside fp32 eager and OpenVINO. A name that ends in -int8 runs with precision="int8"."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.utils._pytree as pytree

from accelshim import accel_report, enable_accel
from accelshim.base.compare import relative_error
from accelshim.cli.contest import twin
from benchmarks import kernel_time, openvino_peer, workloads
from benchmarks.rounds import EAGER, OURS, Stopwatch, in_turns
from benchmarks.settings import Settings, is_left_out
from benchmarks.workloads import Case

WARM_CALLS = 4  # which trace, count the arithmetic and make the guards quick
_INT8 = "-int8"
_EAGER_ROUNDS = 3


def _in_fp32(case: Case) -> Case:
    """The case itself, or its half-precision weights and inputs widened."""
    if case.model.dtype is torch.float32:
        return case
    model = twin(case.model)
    model.load_state_dict({name: value.float() for name, value in model.state_dict().items()}, assign=True)
    return Case(model, dict(case.inputs), case.method).to(torch.float32)


def ours(case: Case, settings: Settings, precision: str = "full") -> Case:
    """An enabled twin, warmed up."""
    model = enable_accel(twin(case.model), strict=True, cache_dir=settings.our_cache, precision=precision)
    case = dataclasses.replace(case, model=model)
    for _ in range(WARM_CALLS):
        case.step()
    return case


def _build(name: str) -> tuple[Case, str]:
    return workloads.build(name.removesuffix(_INT8)), "int8" if name.endswith(_INT8) else "full"


def _converted(baseline: Case, name: str, settings: Settings) -> Path | None:
    if is_left_out(openvino_peer.NAME, openvino_peer.missing(name.endswith(_INT8))):
        return None
    return openvino_peer.converted(baseline, name, settings.cache, name.endswith(_INT8))


def prepare(name: str, settings: Settings) -> None:
    _converted(_in_fp32(_build(name)[0]), name, settings)


def enabled(name: str, settings: Settings) -> Callable[[], Any]:
    case, precision = _build(name)
    return ours(case, settings, precision).step


def measure(name: str, settings: Settings, rounds: int) -> dict[str, Any]:
    case, precision = _build(name)
    baseline = _in_fp32(case)
    steps = {EAGER: baseline.step}
    # The peer goes first: what it changes in the process as it converts would make ours trace again.
    if path := _converted(baseline, name, settings):
        infer = openvino_peer.compiled(path, baseline, case.model.dtype is torch.bfloat16)
        steps[openvino_peer.NAME] = functools.partial(infer, *pytree.tree_leaves(baseline.inputs))
    for step in steps.values():
        step()
    if precision == "int8":  # weights of its own, since another's use of them can look like a write
        case = _build(name)[0]
    case = ours(case, settings, precision)
    timers = {who: Stopwatch(step) for who, step in (steps | {OURS: case.step}).items()}
    found = {
        "seconds": in_turns(timers, rounds, {EAGER: _EAGER_ROUNDS}),
        "errors": {who: relative_error(timers[who].result, timers[EAGER].result) for who in timers if who != EAGER},
        "kernel_seconds": kernel_time.by_kind(case.step),
        "compiled_share": accel_report(case.model).to_dict()["compiled_share"],
    }
    return found | (_int8_share(case, rounds) if precision == "int8" else {})


def _int8_share(case: Case, rounds: int) -> dict[str, float]:
    """In the best of the calls, as the peak is."""
    from benchmarks import machine  # it uses private names, which a checkout given to --against may lack

    rate, peak = max(kernel_time.int8_rate(case.step) for _ in range(rounds)), machine.int8_peak()
    return {"int8_gops": rate, "int8_peak_gops": peak, "int8_share": rate / peak}
