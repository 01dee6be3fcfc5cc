"""The fusions find the spellings of diffusers' own models, as Dynamo captures them."""

import pytest
import torch

from accelshim import accel_report, enable_accel
from accelshim.testing.pipelines import tiny_inputs, tiny_pipeline

MODULATED = {"ada_layer_norm", "mul_add", "attention"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pixart-sigma", {*MODULATED, "gelu"}),
        ("flux", {*MODULATED, "gelu", "rms_norm", "rope"}),
        ("flux2-klein", {*MODULATED, "gated_activation", "rms_norm", "rope"}),
        ("qwen-image", {*MODULATED, "gelu", "rms_norm", "rope"}),
        ("wan", {*MODULATED, "gelu", "rms_norm", "rope"}),
        ("sdxl", {"attention", "gated_activation"}),
    ],
)
def test_fusions_fire(name, expected):
    pipe = tiny_pipeline(name)
    denoiser = enable_accel(getattr(pipe, "unet", None) or pipe.transformer, strict=True, target="torch")
    pipe(**tiny_inputs(name), generator=torch.Generator().manual_seed(0))
    assert set(accel_report(denoiser).to_dict()["fusions"]) >= expected
