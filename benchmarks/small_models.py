"""Models so small that a call's fixed cost shows: one of a single region, and a BERT of two layers of 128."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import diffusers
import torch
import transformers

from accelshim import accel_report, enable_accel
from accelshim.base.compare import relative_error
from accelshim.cli.contest import twin
from benchmarks import kernel_time
from benchmarks.rounds import EAGER, OURS, Stopwatch, in_turns
from benchmarks.settings import Settings

_CALLS = 50  # in a turn


class _Block(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(64, 64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + torch.nn.functional.gelu(self.linear(x))


class _OneRegion(diffusers.ModelMixin):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = torch.nn.ModuleList([_Block()])

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        return (self.blocks[0](x),)


def _build(name: str) -> tuple[Any, torch.Tensor]:
    torch.manual_seed(0)
    if name == "region":
        return _OneRegion().eval(), torch.randn(8, 64)
    config = transformers.BertConfig(hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=512)
    return transformers.BertModel(config).eval(), torch.arange(1000, 1016)[None]


def _turn(model: Any, given: torch.Tensor) -> torch.Tensor:
    for _ in range(_CALLS):
        output = model(given)
    return output[0]


def _a_call(timer: Callable[[], float]) -> float:
    return timer() / _CALLS


@torch.no_grad()
def measure(name: str, settings: Settings, rounds: int) -> dict[str, Any]:
    stock, given = _build(name)
    ours = enable_accel(twin(stock), strict=True, cache_dir=settings.our_cache)
    watches = {who: Stopwatch(functools.partial(_turn, model, given)) for who, model in ((EAGER, stock), (OURS, ours))}
    for watch in watches.values():
        watch()

    def in_kernels() -> float:
        """From a turn of its own, since profiling adds to the cost of a call."""
        spent = kernel_time.by_kind(watches[OURS])
        return sum(spent.values()) - spent[kernel_time.OUTSIDE]

    timers = {who: functools.partial(_a_call, timer) for who, timer in (watches | {"kernels": in_kernels}).items()}
    seconds = in_turns(timers, rounds)
    kernels, report = seconds.pop("kernels"), accel_report(ours).to_dict()
    outside = [1000 * (whole - part) for whole, part in zip(seconds[OURS], kernels, strict=True)]
    return {
        "seconds": seconds,
        "errors": {OURS: relative_error(watches[OURS].result, watches[EAGER].result)},
        "calls": {kind: report[f"{kind}_calls"] for kind in ("compiled", "eager")},
        "fixed_ms" if name == "region" else "call_outside_ms": outside,
    }
