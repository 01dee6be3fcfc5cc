"""What the benchmark times: one step of a denoiser at its real width and a reduced depth.

    case = build("pixart")
    enable_accel(case.model)
    output = case.step()

`GOALS` are the rows we tune on. `LARGE` has ten times their tokens or pixels. `HELD_OUT` are other models and
non-square sizes: do not tune on them, they show whether the tuning is general. `PARTS` are the rest of a pipeline.
`python -m benchmarks NAME` times any of them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import accelerate
import diffusers
import torch
import transformers

DDPM_CHECKPOINT = "google/ddpm-cifar10-32"
_POOL_SIZE = 1_000_003  # a prime, so that no two rows of a weight are alike


@dataclasses.dataclass
class Case:
    model: torch.nn.Module
    inputs: dict[str, Any]
    method: str = "forward"

    @torch.no_grad()
    def step(self) -> torch.Tensor:
        call = self.model if self.method == "forward" else getattr(self.model, self.method)
        output = call(**self.inputs, return_dict=False)[0]
        return output if isinstance(output, torch.Tensor) else output.parameters  # an encoder gives a distribution

    def to(self, dtype: torch.dtype) -> Case:
        """Cast in place. Timesteps and positions stay as they are, as in a pipeline."""
        torch.nn.Module.to(self.model, dtype)
        for group in (self.inputs, self.inputs.get("added_cond_kwargs", {})):
            for name, value in group.items():
                if name.endswith(("sample", "hidden_states", "projections", "embeds")):
                    group[name] = value.to(dtype)
        return self


def random_model(model_class: Any, **config: Any) -> Any:
    """Weights scaled as torch's defaults are, but copied from one pool: drawing a billion numbers takes too long."""
    with accelerate.init_empty_weights():
        model = model_class(**config)
    pool = torch.empty(2 * _POOL_SIZE, device="cpu").uniform_(-1, 1, generator=torch.Generator().manual_seed(0))
    pool = pool.to(torch.get_default_device())
    pool[_POOL_SIZE:] = pool[:_POOL_SIZE]
    weights, start = {}, 0
    for name, empty in model.named_parameters(remove_duplicate=False):
        weight = weights[name] = torch.empty(empty.shape)
        scale = 1 / math.sqrt(empty[0].numel()) if empty.dim() > 1 else 0.05
        for piece in weight.view(-1).split(_POOL_SIZE):
            torch.mul(pool[start : start + len(piece)], scale, out=piece)
            start = (start + len(piece)) % _POOL_SIZE
        if empty.dim() == 1 and name.endswith("weight"):
            weight += 1  # the scale of a norm
    model.load_state_dict(weights, assign=True, strict=False)
    return model.eval()


def _noise(*shape: int) -> torch.Tensor:
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape)), device="cpu")
    return noise.to(torch.get_default_device())


def pixart(height: int = 32, width: int = 32, text: int = 120, **config: Any) -> Case:
    config = {"num_layers": 4, "sample_size": 32, "caption_channels": 4096, **config}
    model = random_model(diffusers.PixArtTransformer2DModel, use_additional_conditions=False, **config)
    inputs = {
        "hidden_states": _noise(2, 4, height, width),
        "encoder_hidden_states": _noise(2, text, config["caption_channels"]),
        "encoder_attention_mask": (torch.arange(text) < torch.tensor([[text], [text * 3 // 4]])).long(),
        "timestep": torch.tensor([500, 500]),
    }
    return Case(model, inputs)


def flux2(height: int = 16, width: int = 16, text: int = 64, **config: Any) -> Case:
    config = {"num_layers": 1, "num_single_layers": 2, "num_attention_heads": 24, "joint_attention_dim": 7680, **config}
    model = random_model(diffusers.Flux2Transformer2DModel, attention_head_dim=128, guidance_embeds=False, **config)
    inputs = {
        "hidden_states": _noise(1, height * width, 128),
        "encoder_hidden_states": _noise(1, text, config["joint_attention_dim"]),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1, height, width, 1)))[None],
        "txt_ids": torch.cartesian_prod(*map(torch.arange, (1, 1, 1, text)))[None],
    }
    return Case(model, inputs)


def sdxl(height: int = 32, width: int = 32, **config: Any) -> Case:
    config = {
        "block_out_channels": (320, 640, 1280),
        "attention_head_dim": (5, 10, 20),
        "transformer_layers_per_block": (1, 1, 2),
        **config,
    }
    model = random_model(
        diffusers.UNet2DConditionModel,
        sample_size=128,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
        **config,
    )
    sizes = torch.tensor([[height, width, 0, 0, height, width]]) * 8.0
    inputs = {
        "sample": _noise(1, 4, height, width),
        "timestep": torch.tensor(500.0),
        "encoder_hidden_states": _noise(1, 77, 2048),
        "added_cond_kwargs": {"text_embeds": _noise(1, 1280), "time_ids": sizes},
    }
    return Case(model, inputs)


def ddpm(height: int = 32, width: int = 32, batch: int = 4) -> Case:
    model = diffusers.UNet2DModel.from_pretrained(DDPM_CHECKPOINT)
    return Case(model, {"sample": _noise(batch, 3, height, width), "timestep": torch.tensor(500)})


def vae(height: int = 16, width: int = 16, layers: int = 2) -> Case:
    model = random_model(
        diffusers.AutoencoderKL,
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=layers,
        sample_size=1024,
    )
    return Case(model, {"z": _noise(1, 4, height, width)}, "decode")


def sd3() -> Case:
    model = random_model(
        diffusers.SD3Transformer2DModel, num_layers=3, num_attention_heads=24, caption_projection_dim=1536
    )
    inputs = {
        "hidden_states": _noise(1, 16, 30, 44),
        "encoder_hidden_states": _noise(1, 154, 4096),
        "pooled_projections": _noise(1, 2048),
        "timestep": torch.tensor([500.0]),
    }
    return Case(model, inputs)


def wan() -> Case:
    model = random_model(diffusers.WanTransformer3DModel, num_layers=2, num_attention_heads=12, ffn_dim=8960)
    inputs = {
        "hidden_states": _noise(1, 16, 3, 18, 26),
        "timestep": torch.tensor([500]),
        "encoder_hidden_states": _noise(1, 100, 4096),
    }
    return Case(model, inputs)


def sd15() -> Case:
    """Stable Diffusion 1.5's UNet, with heads of 40, 80 and 160."""
    model = random_model(diffusers.UNet2DConditionModel, cross_attention_dim=768, layers_per_block=1)
    inputs = {
        "sample": _noise(1, 4, 24, 40),
        "timestep": torch.tensor(500.0),
        "encoder_hidden_states": _noise(1, 77, 768),
    }
    return Case(model, inputs)


def vae_encoder(side: int = 128) -> Case:
    return Case(vae().model, {"x": _noise(1, 3, side, side)}, "encode")


def video_decoder(name: str, *latents: int) -> Case:
    """At its default config, which is the released model's, and so at full depth."""
    return Case(random_model(getattr(diffusers, f"AutoencoderKL{name}")), {"z": _noise(1, *latents)}, "decode")


def _text_encoder(model_class: Any, tokens: int, **config: Any) -> Case:
    model = random_model(model_class, config=model_class.config_class(vocab_size=1000, use_cache=False, **config))
    mask = (torch.arange(tokens) < tokens * 3 // 4).long()[None]
    return Case(model, {"input_ids": torch.arange(tokens)[None], "attention_mask": mask})


def t5(layers: int = 1) -> Case:
    """T5-XXL, as PixArt calls it."""
    sizes = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
    return _text_encoder(transformers.T5EncoderModel, 120, num_layers=layers, **sizes)


def qwen3(layers: int = 2, model_class: Any = None) -> Case:
    """Qwen3-4B, which is Flux2-klein's text encoder."""
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_attention_heads": 32, "num_key_value_heads": 8}
    return _text_encoder(model_class or transformers.Qwen3Model, 128, num_hidden_layers=layers, **sizes)


def resnet(batch: int = 1) -> Case:
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return Case(model, {"pixel_values": _noise(batch, 3, 224, 224)})


def smoke() -> Case:
    """Small enough to try the benchmark itself in seconds."""
    return pixart(8, 12, 9, num_layers=2, num_attention_heads=2, cross_attention_dim=144, caption_channels=32)


Builders = dict[str, Callable[[], Case]]
GOALS: Builders = {
    "pixart": pixart,
    "flux2": flux2,
    "sdxl": sdxl,
    "ddpm": ddpm,
    "vae": vae,
    "pixart-bf16": lambda: pixart().to(torch.bfloat16),
}
LARGE: Builders = {
    "pixart-10x": partial(pixart, 102, 102),
    "flux2-10x": partial(flux2, 56, 56),
    "sdxl-10x": partial(sdxl, 100, 104),
    "ddpm-10x": partial(ddpm, 104, 104),
    "vae-10x": partial(vae, 51, 51),
    "vae-encoder-10x": partial(vae_encoder, 408),
    "wan-decoder-10x": partial(video_decoder, "Wan", 16, 2, 25, 26),
}
HELD_OUT: Builders = {
    "pixart-wide": partial(pixart, 26, 46, 77),
    "sd3": sd3,
    "wan": wan,
    "sdxl-tall": partial(sdxl, 44, 28),
    "sd15": sd15,
    "vae-wide": partial(vae, 13, 22),
}
PARTS: Builders = {
    "t5": t5,
    "qwen3": qwen3,
    "vae-encoder": vae_encoder,
    "wan-decoder": partial(video_decoder, "Wan", 16, 2, 8, 8),
    "qwen-decoder": partial(video_decoder, "QwenImage", 16, 1, 16, 16),
    "ltx-decoder": partial(video_decoder, "LTXVideo", 128, 2, 4, 4),
    "hunyuan-decoder": partial(video_decoder, "HunyuanVideo", 16, 2, 6, 6),
    "cogvideox-decoder": partial(video_decoder, "CogVideoX", 16, 2, 6, 6),
    "mochi-decoder": partial(video_decoder, "Mochi", 12, 2, 5, 5),
    "resnet": resnet,
    "resnet-8": partial(resnet, 8),
}
WORKLOADS: Builders = {**GOALS, **PARTS, **LARGE, **HELD_OUT, "smoke": smoke}


def build(name: str) -> Case:
    return WORKLOADS[name]()
