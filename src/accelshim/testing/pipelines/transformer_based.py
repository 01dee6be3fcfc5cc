"""The tiny pipelines whose denoiser is a transformer. Each has at least two of every repeated block."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import diffusers

from accelshim.testing.pipelines import autoencoders, text
from accelshim.testing.pipelines.autoencoders import CHANNELS

_WIDTH = 32
_BLOCKS = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}
_PACKED = 4 * CHANNELS  # these pipelines fold each 2x2 patch into the channels


def _pixart(pipeline_class: Any) -> Any:
    transformer = diffusers.PixArtTransformer2DModel(
        **_BLOCKS, sample_size=8, cross_attention_dim=_WIDTH, caption_channels=text.WIDTH
    )
    return pipeline_class(
        transformer=transformer,
        scheduler=diffusers.DPMSolverMultistepScheduler(),
        vae=autoencoders.kl(scaling_factor=1.0),
        text_encoder=text.t5(),
        tokenizer=text.tokenizer(),
    )


def _flux() -> Any:
    transformer = diffusers.FluxTransformer2DModel(
        **_BLOCKS,
        num_single_layers=2,
        in_channels=_PACKED,
        joint_attention_dim=text.WIDTH,
        pooled_projection_dim=text.WIDTH,
        guidance_embeds=True,
        axes_dims_rope=(4, 6, 6),
    )
    return diffusers.FluxPipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=autoencoders.kl(scaling_factor=0.3611, shift_factor=0.1159),
        text_encoder=text.clip(projection=False),
        text_encoder_2=text.t5(),
        tokenizer=text.clip_tokenizer(),
        tokenizer_2=text.tokenizer(),
    )


def _flux2_klein() -> Any:
    transformer = diffusers.Flux2Transformer2DModel(
        **_BLOCKS,
        num_single_layers=2,
        in_channels=_PACKED,
        joint_attention_dim=3 * text.WIDTH,
        timestep_guidance_channels=32,
        guidance_embeds=False,
        axes_dims_rope=(4, 4, 4, 4),
    )
    return diffusers.Flux2KleinPipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=autoencoders.flux2(),
        text_encoder=text.qwen3(),
        tokenizer=text.tokenizer(),
    )


def _qwen_image() -> Any:
    transformer = diffusers.QwenImageTransformer2DModel(
        **_BLOCKS, in_channels=_PACKED, out_channels=CHANNELS, joint_attention_dim=text.WIDTH, axes_dims_rope=(4, 6, 6)
    )
    return diffusers.QwenImagePipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=autoencoders.qwen_image(),
        text_encoder=text.qwen2_5_vl(),
        tokenizer=text.qwen_image_tokenizer(),
    )


def _sd3() -> Any:
    transformer = diffusers.SD3Transformer2DModel(
        **{**_BLOCKS, "num_layers": 3},  # the last block is unlike the others
        sample_size=8,
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        joint_attention_dim=2 * text.WIDTH,
        caption_projection_dim=_WIDTH,
        pooled_projection_dim=2 * text.WIDTH,
        pos_embed_max_size=32,
        qk_norm="rms_norm",
    )
    return diffusers.StableDiffusion3Pipeline(
        transformer=transformer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        vae=autoencoders.kl(scaling_factor=1.5305, shift_factor=0.0609),
        text_encoder=text.clip(projection=True),
        text_encoder_2=text.clip(projection=True),
        text_encoder_3=text.t5(2 * text.WIDTH),
        tokenizer=text.clip_tokenizer(),
        tokenizer_2=text.clip_tokenizer(),
        tokenizer_3=text.tokenizer(),
    )


def _wan() -> Any:
    transformer = diffusers.WanTransformer3DModel(
        **_BLOCKS,
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        text_dim=text.WIDTH,
        freq_dim=32,
        ffn_dim=48,
        rope_max_seq_len=32,
    )
    return diffusers.WanPipeline(
        transformer=transformer,
        scheduler=diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        vae=autoencoders.wan(),
        text_encoder=text.umt5(),
        tokenizer=text.tokenizer(),
    )


def _sana() -> Any:
    transformer = diffusers.SanaTransformer2DModel(
        **_BLOCKS,
        sample_size=16,
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        num_cross_attention_heads=2,
        cross_attention_head_dim=16,
        cross_attention_dim=_WIDTH,
        caption_channels=text.WIDTH,
    )
    return diffusers.SanaPipeline(
        transformer=transformer,
        scheduler=diffusers.DPMSolverMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        vae=autoencoders.deep_compression(),
        text_encoder=text.gemma2(),
        tokenizer=text.tokenizer(),
    )


BUILDERS: dict[str, Callable[[], Any]] = {
    "pixart-alpha": lambda: _pixart(diffusers.PixArtAlphaPipeline),
    "pixart-sigma": lambda: _pixart(diffusers.PixArtSigmaPipeline),
    "flux": _flux,
    "flux2-klein": _flux2_klein,
    "qwen-image": _qwen_image,
    "sd3": _sd3,
    "wan": _wan,
    "sana": _sana,
}
