"""From a prompt to a picture, in Stable Diffusion 1.5's shape: a random CLIP and UNet, and the real VAE.

OpenVINO runs in the same diffusers pipeline, with those three parts converted.
"""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from accelshim import accel_report, enable_accel
from accelshim.base.compare import relative_error
from accelshim.cli.contest import twin
from accelshim.testing.pipelines import text
from benchmarks import openvino_peer
from benchmarks.rounds import EAGER, OURS, Stopwatch, in_turns
from benchmarks.settings import Settings, is_left_out
from benchmarks.workloads import Case, random_model

VAE_CHECKPOINT = "stabilityai/sd-vae-ft-mse"
_STEPS, _TOKENS, _TEXT_WIDTH = 2, 77, 768
_TRACED_SIDE = 128  # converting runs each part, and the file is for any size


def _pipeline() -> Any:
    sizes = {"hidden_size": _TEXT_WIDTH, "intermediate_size": 3072, "num_attention_heads": 12}
    clip = transformers.CLIPTextConfig(**sizes, pad_token_id=0, eos_token_id=1, bos_token_id=None)
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    pipe = diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL.from_pretrained(VAE_CHECKPOINT),
        text_encoder=random_model(transformers.CLIPTextModel, config=clip),
        tokenizer=text.tokenizer(_TOKENS),
        unet=random_model(diffusers.UNet2DConditionModel, sample_size=64, cross_attention_dim=_TEXT_WIDTH),
        scheduler=diffusers.DDIMScheduler(**betas, clip_sample=False, set_alpha_to_one=False, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _parts(pipe: Any, side: int) -> dict[str, Case]:
    latents, states = torch.zeros(1, 4, side // 8, side // 8), torch.zeros(1, _TOKENS, _TEXT_WIDTH)
    return {
        "clip": Case(pipe.text_encoder, {"input_ids": torch.arange(_TOKENS)[None]}),
        "unet": Case(pipe.unet, {"sample": latents, "timestep": torch.tensor(1), "encoder_hidden_states": states}),
        "vae": Case(pipe.vae, {"z": latents}, "decode"),
    }


def _converted(pipe: Any, settings: Settings) -> dict[str, Path]:
    if is_left_out(openvino_peer.NAME, openvino_peer.missing()):
        return {}
    convert = functools.partial(openvino_peer.converted, cache=settings.cache, any_size=True)
    return {name: convert(case, f"picture-{name}") for name, case in _parts(pipe, _TRACED_SIDE).items()}


def _on_openvino(pipe: Any, paths: dict[str, Path], side: int) -> Any:
    clip, unet, vae = (openvino_peer.compiled(paths[name], case) for name, case in _parts(pipe, side).items())
    pipe = twin(pipe)
    pipe.text_encoder.forward = lambda ids, **_: (clip(ids),)
    pipe.unet.forward = lambda sample, step, encoder_hidden_states, **_: (unet(sample, step, encoder_hidden_states),)
    pipe.vae.decode = lambda latents, **_: (vae(latents),)
    return pipe


def _draw(pipe: Any, side: int, steps: int) -> torch.Tensor:
    call = {"height": side, "width": side, "num_inference_steps": steps, "guidance_scale": 1.0, "output_type": "pt"}
    return pipe("A lighthouse at dusk", **call, generator=torch.Generator().manual_seed(0)).images


def prepare(side: str, settings: Settings) -> None:
    _converted(_pipeline(), settings)


def measure(side: str, settings: Settings, rounds: int) -> dict[str, Any]:
    pixels, pipes = int(side), {EAGER: (stock := _pipeline())}
    if paths := _converted(stock, settings):
        pipes[openvino_peer.NAME] = _on_openvino(stock, paths, pixels)
    pipes[OURS] = enable_accel(twin(stock), strict=True, cache_dir=settings.our_cache)
    for who, pipe in pipes.items():
        _draw(pipe, 64 if who == EAGER else pixels, 1)
    timers = {who: Stopwatch(functools.partial(_draw, pipe, pixels, _STEPS)) for who, pipe in pipes.items()}
    seconds = in_turns(timers, rounds, {EAGER: 1})
    assert not accel_report(pipes[OURS]).to_dict()["eager_calls"], accel_report(pipes[OURS])
    errors = {who: relative_error(timers[who].result, timers[EAGER].result) for who in timers if who != EAGER}
    return {"seconds": seconds, "errors": errors}
