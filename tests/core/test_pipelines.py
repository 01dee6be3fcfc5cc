"""Whole pipelines on the default target."""

import diffusers
import numpy as np
import pytest
import torch

from accelshim import disable_accel, enable_accel
from accelshim.testing.pipelines import NAMES, tiny_pipeline
from tests.core.twins import error, picture, report


def check(pipe, run):
    stock = run(pipe)
    assert error(run(enable_accel(pipe, strict=True)), stock) < 1e-4
    found = report(pipe)
    assert (found["target"], found["fallbacks"], found["eager_calls"]) == ("native", [], 0)
    assert found["compiled_share"] > 0.9
    assert np.array_equal(run(disable_accel(pipe)), stock)


@pytest.mark.parametrize("name", NAMES)
def test_tiny(name):
    check(tiny_pipeline(name), lambda pipe: picture(pipe, name))


def test_a_real_checkpoint():
    try:
        pipe = diffusers.DDPMPipeline.from_pretrained("google/ddpm-cifar10-32")
    except OSError as problem:
        pytest.skip(f"the checkpoint cannot be downloaded: {problem}")
    check(pipe, lambda pipe: pipe(num_inference_steps=3, generator=torch.manual_seed(0), output_type="np")[0])
