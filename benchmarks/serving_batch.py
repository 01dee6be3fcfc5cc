"""Requests that all come at once, beside stock's `generate_batch`, llama-server and OpenVINO GenAI."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from accelshim import accel_report, enable_accel, warmup
from benchmarks import llama_server_peer, openvino_genai_peer, smollm2
from benchmarks.rounds import EAGER, OURS, Stopwatch, in_turns
from benchmarks.serving_load import FULL, WARM_UP, Load, Prompts
from benchmarks.settings import Settings, is_left_out

NUM_BLOCKS = 48  # of 256 tokens. Left alone, stock would zero a pool of 60% of the machine's memory
Generate = Callable[[Prompts, int], Prompts]


def prepare(kind: str, settings: Settings, size: str = "135M") -> tuple[Path | None, Path | None]:
    """llama-server's file and OpenVINO GenAI's folder, for the peers that are there."""
    file, exported = None, openvino_genai_peer.folder_of(smollm2.checkpoint(size), kind, settings.files)
    if not is_left_out(llama_server_peer.NAME, llama_server_peer.missing(settings.llama_cpp)):
        file = smollm2.gguf_file(kind, settings, size)
    if is_left_out(openvino_genai_peer.NAME, openvino_genai_peer.missing(exported, settings.exporter)):
        return file, None
    return file, openvino_genai_peer.exported(smollm2.checkpoint(size), kind, settings.files, settings.exporter)


def _generate_batch(model: Any, prompts: Prompts, new_tokens: int) -> Prompts:
    config = transformers.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=NUM_BLOCKS, allow_block_sharing=False)
    return [result.generated_tokens for result in model.generate_batch(prompts, config, batching).values()]


def measure(
    kind: str, settings: Settings, rounds: int, size: str = "135M", load: Load = FULL, with_stock: bool = False
) -> dict[str, Any]:
    """Stock is slow, so it is timed once at most."""
    file, exported = prepare(kind, settings, size)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2.checkpoint(size))
    prompts, short = load.prompts(tokenizer, 0), (WARM_UP if load == FULL else load)
    model = smollm2.load("bfloat16", size) if kind == "bf16" else smollm2.load_quantized(kind, settings, size)
    enable_accel(model, strict=True, cache_dir=settings.our_cache, precision="full" if kind == "bf16" else "int8")
    warmup(model, continuous_batching=True, forbid_compile=True)

    with contextlib.ExitStack() as stack:
        contenders: dict[str, Generate] = {OURS: functools.partial(_generate_batch, model)}
        if file:
            server = stack.enter_context(llama_server_peer.server(file, settings.llama_cpp))
            contenders[llama_server_peer.NAME] = functools.partial(llama_server_peer.generate, server)
        if exported:
            contenders[openvino_genai_peer.NAME] = openvino_genai_peer.generator(exported)
        for generate in contenders.values():
            generate(short.prompts(tokenizer, 1), short.new_tokens)
        if with_stock:
            contenders[EAGER] = functools.partial(_generate_batch, smollm2.load("bfloat16", size))
            contenders[EAGER]([prompts[0][:2]], 1)
        if file:
            server.check_idle()
        before = accel_report(model).to_dict()
        timers = {who: Stopwatch(functools.partial(each, prompts, load.new_tokens)) for who, each in contenders.items()}
        seconds = in_turns(timers, rounds, {EAGER: 1})
    after = accel_report(model).to_dict()
    assert after["compiled_calls"] > before["compiled_calls"] and not after["eager_calls"], accel_report(model)
    for who, timer in timers.items():
        assert [len(answer) for answer in timer.result] == [load.new_tokens] * len(prompts), who

    # A contender with a wrongly converted model would be just as fast, so the results keep how far each agrees with us.
    firsts = {who: np.array(timer.result)[:, 0] for who, timer in timers.items()}
    agreement = {who: float(np.mean(found == firsts[OURS])) for who, found in firsts.items() if who != OURS}
    rate = len(prompts) * load.new_tokens / statistics.median(seconds[OURS])
    return {"seconds": seconds, "tokens_per_second": rate, "same_first_tokens": agreement}
