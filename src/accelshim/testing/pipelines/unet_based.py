"""The tiny pipelines whose denoiser is a UNet."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import diffusers

from accelshim.testing.pipelines import autoencoders, text


def _sdxl(pipeline_class: Any) -> Any:
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=(2, 2),
        transformer_layers_per_block=(1, 2),
        use_linear_projection=True,
        norm_num_groups=4,
        cross_attention_dim=2 * text.WIDTH,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + text.WIDTH,
    )
    scheduler = diffusers.EulerDiscreteScheduler(
        beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", timestep_spacing="leading", steps_offset=1
    )
    return pipeline_class(
        unet=unet,
        scheduler=scheduler,
        vae=autoencoders.kl(scaling_factor=0.13025),
        text_encoder=text.clip(projection=False),
        text_encoder_2=text.clip(projection=True),
        tokenizer=text.clip_tokenizer(),
        tokenizer_2=text.clip_tokenizer(),
    )


def _ddpm() -> Any:
    unet = diffusers.UNet2DModel(
        sample_size=16,
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        norm_num_groups=4,
        attention_head_dim=None,
        downsample_padding=0,
    )
    # Random weights remove no noise, so with the usual "epsilon" nearly half of the pixels would be clipped.
    return diffusers.DDPMPipeline(unet=unet, scheduler=diffusers.DDPMScheduler(prediction_type="sample"))


BUILDERS: dict[str, Callable[[], Any]] = {
    "sdxl": lambda: _sdxl(diffusers.StableDiffusionXLPipeline),
    "sdxl-img2img": lambda: _sdxl(diffusers.StableDiffusionXLImg2ImgPipeline),
    "sdxl-inpaint": lambda: _sdxl(diffusers.StableDiffusionXLInpaintPipeline),
    "ddpm": _ddpm,
}
