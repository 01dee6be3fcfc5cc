"""What top-p and a repetition penalty add to a token of SmolLM2, and whether a seed gives stock's tokens."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from accelshim.cli.contest import twin
from benchmarks import kernel_time, smollm2
from benchmarks.rounds import EAGER, OURS, Stopwatch, in_turns
from benchmarks.settings import Settings
from benchmarks.smollm2 import NEW_TOKENS

_SAMPLING = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.1}
_GREEDY = "greedy"
# Both calls run the same of these, and their noise is larger than the difference that is sought.
_SHARED_KERNELS = ("matmul", "attention")


def _seeded(model: Any, count: int = NEW_TOKENS) -> Callable[[], torch.Tensor]:
    call = smollm2.call(model, count, **_SAMPLING)

    def sample() -> torch.Tensor:
        torch.default_generator.manual_seed(0)
        return call()

    return sample


def measure(dtype: str, settings: Settings, rounds: int) -> dict[str, Any]:
    stock = smollm2.load(dtype)
    ours = smollm2.ours(twin(stock), settings)
    for model in (stock, ours):
        _seeded(model, 4)()
    eager, watches = Stopwatch(_seeded(stock)), {OURS: Stopwatch(_seeded(ours)), _GREEDY: Stopwatch(smollm2.call(ours))}
    rests: dict[str, list[float]] = {who: [] for who in watches}

    def turn(who: str) -> float:
        spent = kernel_time.by_kind(watches[who])
        rests[who].append(sum(seconds for kind, seconds in spent.items() if kind not in _SHARED_KERNELS))
        return sum(spent.values())

    seconds = in_turns({EAGER: eager} | {who: functools.partial(turn, who) for who in watches}, rounds, {EAGER: 2})
    same, greedy_seconds = smollm2.same_tokens(watches[OURS].result, eager.result), seconds.pop(_GREEDY)
    return {
        "seconds": seconds,
        "greedy_seconds": greedy_seconds,
        "added_ms": [1000 * (sampled - greedy) / NEW_TOKENS for sampled, greedy in zip(*rests.values(), strict=True)],
        "same_tokens": {OURS: same},
        "has_stock_tokens": same == NEW_TOKENS,
    }
