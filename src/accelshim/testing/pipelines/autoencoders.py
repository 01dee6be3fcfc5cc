"""Autoencoders with four latent channels."""

from __future__ import annotations

from typing import Any

import diffusers

CHANNELS = 4
_HALVING = {
    "block_out_channels": (8, 16),
    "down_block_types": ("DownEncoderBlock2D",) * 2,
    "up_block_types": ("UpDecoderBlock2D",) * 2,
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "sample_size": 16,
    "latent_channels": CHANNELS,
}
_CAUSAL = {
    "base_dim": 4,
    "z_dim": CHANNELS,
    "num_res_blocks": 1,
    "latents_mean": [0.1, -0.2, 0.3, 0.0],
    "latents_std": [1.1, 0.9, 1.2, 1.0],
}


def kl(**config: Any) -> Any:
    return diffusers.AutoencoderKL(**_HALVING, **config)


def flux2() -> Any:
    return diffusers.AutoencoderKLFlux2(**_HALVING)


def qwen_image() -> Any:
    return diffusers.AutoencoderKLQwenImage(**_CAUSAL, dim_mult=[1, 2], temperal_downsample=[False])


def wan() -> Any:
    return diffusers.AutoencoderKLWan(**_CAUSAL, dim_mult=[1, 2, 2, 2])


def deep_compression() -> Any:
    blocks = ("ResBlock", "EfficientViTBlock")
    return diffusers.AutoencoderDC(
        latent_channels=CHANNELS,
        attention_head_dim=4,
        encoder_block_types=blocks,
        decoder_block_types=blocks,
        encoder_block_out_channels=(8, 16),
        decoder_block_out_channels=(8, 16),
        encoder_layers_per_block=(1, 1),
        decoder_layers_per_block=(2, 2),
        encoder_qkv_multiscales=((), (5,)),
        decoder_qkv_multiscales=((), (5,)),
        downsample_block_type="conv",
        upsample_block_type="interpolate",
        scaling_factor=0.41407,
    )
