"""The fusions find the spellings of diffusers' own models, as Dynamo captures them.

The tests of the examples do the same for SDXL, PixArt and Flux2.
"""

import pytest
import torch

from accelshim import accel_report, enable_accel
from accelshim.testing.pipelines import tiny_inputs, tiny_pipeline


@pytest.mark.parametrize(("name", "norms"), [("flux", set()), ("qwen-image", {"rms_norm"}), ("wan", set())])
def test_fusions_fire(name, norms):
    pipe = tiny_pipeline(name)
    enable_accel(pipe.transformer, strict=True, target="torch")
    pipe(**tiny_inputs(name), generator=torch.Generator().manual_seed(0))
    fired = accel_report(pipe.transformer).to_dict()["fusions"]
    assert set(fired) == {"rope", *norms}
