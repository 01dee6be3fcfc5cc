"""SmolLM2's whole greedy `generate`, beside bf16 eager's and llama.cpp's bare steps.

Q4_0 and Q8_0 are GGUF files, and int8 is the bf16 checkpoint. All three run with precision="int8".
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from accelshim.base.compare import relative_error
from benchmarks import kernel_time, llama_cpp_peer, smollm2
from benchmarks.rounds import EAGER, OURS, Stopwatch, in_turns
from benchmarks.settings import Settings, is_left_out
from benchmarks.smollm2 import NEW_TOKENS

_EAGER_ROUNDS, _PROFILED_CALLS = 2, 3


def _model(kind: str, settings: Settings) -> Any:
    model = smollm2.load("bfloat16") if kind in ("bf16", "int8") else smollm2.load_quantized(kind, settings)
    return smollm2.ours(model, settings, "full" if kind == "bf16" else "int8")


def prepare(kind: str, settings: Settings) -> Path:
    return smollm2.gguf_file("Q8_0" if kind == "int8" else kind, settings)


def enabled(kind: str, settings: Settings) -> Callable[[], Any]:
    return smollm2.call(_model(kind, settings))


def measure(kind: str, settings: Settings, rounds: int) -> dict[str, Any]:
    calls, logits = {}, {}
    peer = llama_cpp_peer.NAME + "'s Q8_0" * (kind == "int8")
    if not is_left_out(peer, llama_cpp_peer.missing()):
        llama = llama_cpp_peer.Llama(prepare(kind, settings), smollm2.prompt(), NEW_TOKENS)
        llama.generate(2)
        calls[peer], logits[peer] = functools.partial(llama.generate, NEW_TOKENS), llama.first_logits()
    models = {EAGER: smollm2.load("bfloat16"), OURS: _model(kind, settings)}
    if kind == "int8":
        models["our Q8_0"] = _model("Q8_0", settings)
    logits |= {who: _first_logits(model) for who, model in models.items()}
    calls |= {who: smollm2.call(model) for who, model in models.items()}

    timers = {who: Stopwatch(call) for who, call in calls.items()}
    seconds = in_turns(timers, rounds, {EAGER: _EAGER_ROUNDS})
    others, token = [who for who in timers if who != EAGER], _token_ms(models[OURS], min(rounds, _PROFILED_CALLS))
    return {
        "seconds": seconds,
        "errors": {who: relative_error(logits[who], logits[EAGER]) for who in others},
        "same_tokens": {who: smollm2.same_tokens(timers[who].result, timers[EAGER].result) for who in others},
        "token_ms": token,
        "outside_ms": token[kernel_time.OUTSIDE],
    }


def _first_logits(model: Any) -> torch.Tensor:
    return smollm2.call(model, 1, output_logits=True, return_dict_in_generate=True)().logits[0][0]


def _token_ms(model: Any, calls: int) -> dict[str, float]:
    """By kind of kernel, for a token after the first: a whole call less one that makes a single token."""

    def spent(count: int) -> dict[str, float]:
        profiles = [kernel_time.by_kind(smollm2.call(model, count)) for _ in range(calls)]
        return {kind: statistics.median(each[kind] for each in profiles) for kind in profiles[0]}

    first, whole = spent(1), spent(NEW_TOKENS)
    return {kind: 1000 * (seconds - first.get(kind, 0)) / (NEW_TOKENS - 1) for kind, seconds in whole.items()}
