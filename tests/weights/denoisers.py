"""A small Flux2 whose widths are whole blocks of every format."""

import functools
import tempfile
from pathlib import Path

import diffusers
import peft
import torch

from tests.weights import quantized

_folder = tempfile.TemporaryDirectory(prefix="accelshim-weights-")


@functools.cache
def saved(format):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        sizes = {"num_attention_heads": 2, "attention_head_dim": 128, "joint_attention_dim": 256, "in_channels": 32}
        model = diffusers.Flux2Transformer2DModel(num_layers=1, num_single_layers=1, guidance_embeds=False, **sizes)
    quantized.save(model, Path(_folder.name), format)
    return Path(_folder.name)


def load(format, dtype=torch.float32, folder=None):
    model = quantized.load(diffusers.Flux2Transformer2DModel, folder or saved(format), format, dtype)
    for layer in model.modules():  # that kernel of bitsandbytes computes in bfloat16, whatever it is asked for
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    return model


def inputs(dtype=torch.float32, side=6):
    generator = torch.Generator().manual_seed(1)
    return {
        "hidden_states": torch.randn(1, side * side, 32, generator=generator).to(dtype),
        "encoder_hidden_states": torch.randn(1, 5, 256, generator=generator).to(dtype),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(*map(torch.arange, (1, side, side, 1)))[None],
        "txt_ids": torch.cartesian_prod(*map(torch.arange, (1, 1, 1, 5)))[None],
    }


@torch.no_grad()
def step(model, dtype=torch.float32, side=6):
    return model(**inputs(dtype, side)).sample.as_subclass(torch.Tensor)


def add_lora(model):
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "to_qkv_mlp_proj"], init_lora_weights=False))
    for name, layer in model.named_modules():
        if name.endswith(("lora_A", "lora_B")):
            layer.float()  # peft gives them the stored weight's dtype, and nothing computes in float8
    model.eval()
