import diffusers
import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

from accelshim.base.errors import OptionError
from accelshim.testing.pipelines import NAMES, tiny_inputs, tiny_pipeline


def picture(pipe, name, **keywords):
    return pipe(**{**tiny_inputs(name), **keywords}, generator=torch.Generator().manual_seed(0))[0]


def nudged(x):
    return x + 0.05 * x.flip(-1)


@pytest.mark.parametrize("name", NAMES)
def test_a_tiny_pipeline_repeats_and_hides_nothing(name, tmp_path):
    state = torch.get_rng_state()
    pipe = tiny_pipeline(name)
    assert torch.equal(torch.get_rng_state(), state)
    denoiser = getattr(pipe, "unet", None) or pipe.transformer
    assert all(weight.min() < weight.max() for weight in denoiser.parameters())

    expected = picture(pipe, name)
    assert np.array_equal(picture(tiny_pipeline(name), name), expected)
    assert np.isin(expected, (0, 1)).mean() < 0.05
    assert expected.reshape(-1, 3).std(0).min() > 0.05
    for blocks in (child for child in denoiser.children() if isinstance(child, torch.nn.ModuleList)):
        with blocks[0].register_forward_hook(lambda *call: pytree.tree_map_only(torch.Tensor, nudged, call[-1])):
            assert np.abs(picture(pipe, name) - expected).max() > 1e-3
    if name != "ddpm":
        assert np.abs(picture(pipe, name, prompt="灯台") - expected).max() > 1e-3

    pipe.save_pretrained(tmp_path)
    np.testing.assert_allclose(
        picture(diffusers.DiffusionPipeline.from_pretrained(tmp_path), name), expected, atol=1e-5
    )


def test_an_unknown_name_lists_the_choices():
    with pytest.raises(OptionError, match="pixart-sigma"):
        tiny_pipeline("pixart")
