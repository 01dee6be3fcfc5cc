"""stable-diffusion.cpp as a peer of a Flux2-klein step from a GGUF file.

It needs `pip install stable-diffusion-cpp-python`, which builds it for this CPU. It only makes whole pictures, so it
is given a random text encoder and autoencoder, and one step is timed between two reports of its progress.
"""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import gguf
import torch
import transformers
from safetensors.torch import save_file

from benchmarks import gguf_files

TEXT_TOKENS = 512  # to which it pads every prompt
_ENCODER_WIDTH = 32
TEXT_WIDTH = 3 * _ENCODER_WIDTH  # the states of three layers, side by side

# Parts of diffusers' names, and of those in Black Forest Labs' files. Each is replaced in this order.
_NAMES = {
    "single_transformer_blocks": "single_blocks",
    "transformer_blocks": "double_blocks",
    "context_embedder": "txt_in",
    "x_embedder": "img_in",
    "time_guidance_embed.timestep_embedder.linear_1": "time_in.in_layer",
    "time_guidance_embed.timestep_embedder.linear_2": "time_in.out_layer",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    ".linear.": ".lin.",
    "proj_out": "final_layer.linear",
    "attn.to_qkv_mlp_proj": "linear1",
    "attn.to_out.weight": "linear2.weight",
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
    **{f"attn.to_{part}.": "img_attn.qkv." for part in "qkv"},
    **{f"attn.add_{part}_proj": "txt_attn.qkv" for part in "qkv"},
    **{f"attn.norm_added_{part[0]}.weight": f"txt_attn.norm.{part}_norm.scale" for part in ("query", "key")},
    **{f"attn.norm_{part[0]}.weight": f"img_attn.norm.{part}_norm.scale" for part in ("query", "key")},
    "ff.linear_in": "img_mlp.0",
    "ff.linear_out": "img_mlp.2",
    "ff_context.linear_in": "txt_mlp.0",
    "ff_context.linear_out": "txt_mlp.2",
}


def is_missing() -> bool:
    return importlib.util.find_spec("stable_diffusion_cpp") is None


def write_denoiser(model: Any, path: Path, format: str) -> None:
    """Under the names that both it and diffusers read."""
    parts: dict[str, list[torch.Tensor]] = {}
    for name, weight in model.state_dict().items():
        for ours, theirs in _NAMES.items():
            name = name.replace(ours, theirs)
        parts.setdefault(name.replace("img_attn.", "") if "single_blocks" in name else name, []).append(weight)
    gguf_files.write(gguf.GGUFWriter(path, "flux"), {name: torch.cat(part) for name, part in parts.items()}, format)


def step_timer(path: Path, pixels: int) -> Callable[[], float]:
    """Each call makes a square picture in two steps, and returns the seconds of the second."""
    from stable_diffusion_cpp import StableDiffusion

    sizes = {"hidden_size": _ENCODER_WIDTH, "intermediate_size": 32, "num_hidden_layers": 27, "num_key_value_heads": 8}
    encoder = transformers.Qwen3Model(transformers.Qwen3Config(**sizes)).state_dict()
    save_file({f"model.{name}": weight for name, weight in encoder.items()}, llm := path.with_name("llm.safetensors"))
    save_file(diffusers.AutoencoderKLFlux2().state_dict(), vae := path.with_name("vae.safetensors"))
    settings = {"n_threads": torch.get_num_threads(), "diffusion_flash_attn": True, "vae_decode_only": True}
    peer = StableDiffusion(
        diffusion_model_path=str(path), llm_path=str(llm), vae_path=str(vae), verbose=False, **settings
    )

    def seconds() -> float:
        ends: dict[tuple[int, int], float] = {}

        def note(step: int, steps: int, _: float) -> None:
            ends[step, steps] = time.perf_counter()

        picture = {"width": pixels, "height": pixels, "cfg_scale": 1.0, "sample_method": "euler", "sample_steps": 2}
        peer.generate_image("a lighthouse", progress_callback=note, **picture)
        return ends[2, 2] - ends[1, 2]

    return seconds
