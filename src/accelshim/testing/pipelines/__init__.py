"""Tiny pipelines with random weights: the real classes, built offline in a fraction of a second.

    pipe = tiny_pipeline("flux")
    picture = pipe(**tiny_inputs("flux"), generator=torch.Generator().manual_seed(0))[0]

The pictures are noise, but they depend on the prompt and on every block, so two runs can be compared.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from PIL import Image

from accelshim.base.errors import unknown_choice

__all__ = ["NAMES", "tiny_inputs", "tiny_pipeline"]

_TEXT = {"prompt": "a lighthouse"}
_SIZED = {**_TEXT, "height": 16, "width": 16}
_PADDED = {**_SIZED, "max_sequence_length": 20}
_UNBINNED = {**_PADDED, "use_resolution_binning": False, "clean_caption": False}
_INPUTS: dict[str, dict[str, Any]] = {
    "sdxl": _SIZED,
    "sdxl-img2img": {**_TEXT, "strength": 0.5, "num_inference_steps": 4},  # two steps, starting midway
    "sdxl-inpaint": {**_SIZED, "strength": 1.0},
    "pixart-alpha": _UNBINNED,
    "pixart-sigma": _UNBINNED,
    "flux": _PADDED,
    "flux2-klein": {**_PADDED, "text_encoder_out_layers": (0, 1, 2)},
    "qwen-image": {**_PADDED, "negative_prompt": "fog"},
    "sd3": _PADDED,
    "wan": {**_PADDED, "height": 32, "width": 32, "num_frames": 5},
    "sana": {**_UNBINNED, "height": 32, "width": 32, "complex_human_instruction": None},
    "ddpm": {},
}
NAMES = tuple(_INPUTS)


def tiny_pipeline(name: str, *, seed: int = 0) -> Any:
    """A new pipeline in fp32 on the CPU. One name and seed always give the same weights; the global RNG is kept."""
    _check(name)
    from accelshim.testing.pipelines import transformer_based, unet_based

    state = torch.default_generator.get_state()
    try:
        torch.default_generator.manual_seed(seed)
        pipe = (unet_based.BUILDERS | transformer_based.BUILDERS)[name]()
        for _, component in sorted(pipe.components.items()):
            if isinstance(component, torch.nn.Module):
                _vary_constant_weights(component.eval())
    finally:
        torch.default_generator.set_state(state)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def tiny_inputs(name: str) -> dict[str, Any]:
    """Keywords for a call of `tiny_pipeline(name)`: two steps, numpy output, no generator."""
    _check(name)
    inputs = {"num_inference_steps": 2, "output_type": "np", **_INPUTS[name]}
    if name in ("sdxl-img2img", "sdxl-inpaint"):
        inputs["image"] = Image.fromarray(np.random.default_rng(0).integers(0, 256, (16, 16, 3), dtype=np.uint8))
    if name == "sdxl-inpaint":
        inputs["mask_image"] = Image.fromarray(np.pad(np.full((8, 8), 255, dtype=np.uint8), 4))
    return inputs


def _check(name: str) -> None:
    if name not in NAMES:
        raise unknown_choice("tiny pipeline", name, NAMES)


@torch.no_grad()
def _vary_constant_weights(model: torch.nn.Module) -> None:
    """Biases start at 0 and norm scales at 1, which would hide a kernel that forgets them."""
    for weight in model.parameters():
        if weight.min() == weight.max():
            weight.add_(torch.randn_like(weight), alpha=0.1)
