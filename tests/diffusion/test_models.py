"""A sample of `make diffusers-models`: one class for each thing that needs more than a plain trace."""

import pytest
import torch

from accelshim import enable_accel
from tests.core.twins import error, report
from tests.diffusion import models


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("AutoencoderOobleck", "compiles"),  # the old weight_norm hook; 1-d and transposed convolutions
        ("AutoencoderKLKVAEVideo", "compiles"),  # frame caches in dicts that its blocks write to
        ("AutoencoderKLMochi", "compiles"),  # lists of modules that hold None
        ("LuminaNextDiT2DModel", "compiles"),  # a region returns a list of sizes
        ("MochiTransformer3DModel", "split"),  # a shape that depends on data
    ],
)
def test_a_sample(name, outcome):
    assert models.verdict(name, target="native", strict=True)[0] == outcome


@torch.no_grad()
def test_a_video_autoencoder_with_a_frame_cache_tiles_and_slices():
    ours, twin = (models.build("AutoencoderKLWan", base_dim=8, dim_mult=[1] * 4, num_res_blocks=1) for _ in range(2))
    enable_accel(ours, strict=True)

    def check(latents):
        before = report(ours)["compiled_calls"]
        assert error(ours.decode(latents).sample, twin.decode(latents).sample) < 1e-4
        assert report(ours)["compiled_calls"] > before and not report(ours)["eager_calls"], report(ours)["notes"]

    check(torch.randn(1, 16, 3, 4, 4))
    for model in (ours, twin):
        model.decoder.conv_in.weight.mul_(2)
        model.enable_slicing()
        model.enable_tiling(32, 32, 32, 32)
    check(torch.randn(2, 16, 2, 8, 4))
