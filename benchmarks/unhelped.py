"""What we cost a model that we do not help: python -m benchmarks.unhelped [--width N ...] [ROW ...]

Each row is a model that falls back, stays eager on purpose, or comes close to either, beside an untouched twin. The
last column tells which. The weights are random. The models are narrow, since our cost per call is fixed and so shows
most on those. The exit code is 1 if a row is too slow.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import diffusers
import peft
import torch
import transformers
from torch.overrides import BaseTorchFunctionMode

from accelshim import AccelWarning, accel_report, enable_accel

GOAL = 0.97
_WARM_CALLS = 12
_LEAST_ROUNDS = 15


class Row(NamedTuple):
    make: Callable[[int], Any]  # of a width
    call: Callable[[Any], torch.Tensor]
    context: Callable[[], contextlib.AbstractContextManager[Any]] = torch.no_grad
    options: dict[str, Any] = {}  # noqa: RUF012


def _denoiser(width: int) -> Any:
    sizes = {"num_attention_heads": width // 32, "attention_head_dim": 32, "cross_attention_dim": width}
    return diffusers.PixArtTransformer2DModel(num_layers=4, sample_size=16, **sizes).eval()


def _denoise(model: Any) -> torch.Tensor:
    latents, prompt = torch.ones(1, 4, 16, 16), torch.ones(1, 8, model.config.cross_attention_dim)
    return model(latents, encoder_hidden_states=prompt, timestep=torch.tensor([3])).sample


def _sizes(width: int) -> dict[str, int]:
    return {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 4, "num_attention_heads": 2}


def _language_model(width: int) -> Any:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=512, **_sizes(width))).eval()


def _generate(model: Any, **settings: Any) -> torch.Tensor:
    ids = torch.arange(3, 11)[None]
    return model.generate(ids, attention_mask=ids.sign(), max_new_tokens=8, min_new_tokens=8, **settings)


def _generate_static(model: Any) -> torch.Tensor:
    return _generate(model, cache_implementation="static")


def _captioner(width: int) -> Any:
    tokens = {"vocab_size": 512, "bos_token_id": 1, "sep_token_id": 2}
    vision = {**_sizes(width), "image_size": 64, "initializer_range": 0.02}
    config = transformers.BlipConfig(text_config={**_sizes(width), **tokens}, vision_config=vision)
    return transformers.BlipForConditionalGeneration(config).eval()


def _caption(model: Any) -> torch.Tensor:
    return model.generate(pixel_values=torch.ones(1, 3, 64, 64), max_new_tokens=8, min_new_tokens=8)


def _with_dora(model: Any, *layers: str) -> Any:
    config = peft.LoraConfig(target_modules=list(layers), use_dora=True, init_lora_weights=False)
    return peft.inject_adapter_in_model(config, model).eval()


def _with_recording_hooks(model: Any) -> Any:
    """A hook that keeps what it sees, on each Linear. No program can do that."""
    seen: dict[Any, torch.Tensor] = {}
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda module, args, output: seen.update(last=output))
    return model


ROWS = {
    "dora": Row(lambda width: _with_dora(_denoiser(width), "to_q", "to_k", "to_v"), _denoise),
    "dora-generate": Row(lambda width: _with_dora(_language_model(width), "q_proj", "v_proj"), _generate_static),
    "hooks": Row(lambda width: _with_recording_hooks(_denoiser(width)), _denoise),
    "blip": Row(_captioner, _caption),
    "gradients": Row(_denoiser, _denoise, torch.enable_grad),
    "function-mode": Row(lambda width: _denoiser(width).requires_grad_(False), _denoise, BaseTorchFunctionMode),
    "compile-off": Row(_language_model, _generate, options={"compile": False}),
}


def twins(row: Row, width: int) -> tuple[Any, Any]:
    """An enabled model and an untouched one, warmed up. Raises if they disagree."""
    with torch.random.fork_rng([]):
        ours, twin = (torch.manual_seed(0) and row.make(width) for _ in range(2))
    enable_accel(ours, **row.options)
    with row.context(), warnings.catch_warnings(action="ignore", category=AccelWarning):
        for _ in range(_WARM_CALLS):
            torch.testing.assert_close(row.call(ours), row.call(twin), rtol=1e-3, atol=1e-3)
    return ours, twin


def measure(name: str, width: int, seconds: float) -> tuple[float, str]:
    """The speed as a multiple of stock's, which is the median over pairs of calls, and the table's line."""
    row = ROWS[name]
    ours, twin = twins(row, width)
    times: dict[Any, list[float]] = {ours: [], twin: []}
    end = time.perf_counter() + seconds
    with row.context():
        while time.perf_counter() < end or len(times[ours]) < _LEAST_ROUNDS:
            for model in (ours, twin) if len(times[ours]) % 2 else (twin, ours):
                start = time.perf_counter()
                row.call(model)
                times[model].append(time.perf_counter() - start)
    speed = statistics.median(stock / mine for stock, mine in zip(times[twin], times[ours], strict=True))
    stock, mine = (f"{1e3 * statistics.median(times[model]):.2f}" for model in (twin, ours))
    share = accel_report(ours).to_dict()["compiled_share"] or 0
    return speed, f"| {name} | {width} | {stock} | {mine} | {speed:.3f} | {share:.0%} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--width", type=int, nargs="+", default=[128], help="the hidden size, a multiple of 32")
    parser.add_argument("--seconds", type=float, default=3, help="spent on timing each row")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    print(f"Random weights, 4 layers, {torch.get_num_threads()} threads on {os.cpu_count()} cores.\n")
    print("| Model | Width | Stock, ms | Enabled, ms | Times stock's speed | Compiled share |")
    print("|---|---:|---:|---:|---:|---:|")
    slowest = float("inf")
    for name in arguments.rows or ROWS:
        for width in arguments.width:
            speed, line = measure(name, width, arguments.seconds)
            slowest = min(slowest, speed)
            print(line, flush=True)
    return int(slowest < GOAL)


if __name__ == "__main__":
    sys.exit(main())
