"""On a real GPU, beside an untouched twin there. `make gpu` runs these, and with no GPU rehearses them on the CPU."""

import copy
import os

import pytest
import torch

from accelshim import enable_accel
from accelshim.testing.pipelines import tiny_inputs, tiny_pipeline
from tests.core.twins import Twins, error, pixart, pixart_inputs, report
from tests.generate.models import prompt, tiny

DEVICE = os.environ.get("TESTED_DEVICE", "cuda")
ON_GPU = DEVICE == "cuda"
OPTIONS = {"strict": True, "target": "auto" if ON_GPU else "inductor"}
pytestmark = pytest.mark.skipif(ON_GPU and not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # on by default, and 1e-3 from float32


def moved(inputs):
    return {name: value.to(DEVICE) if torch.is_tensor(value) else value for name, value in inputs.items()}


@torch.no_grad()
def step(model, **sizes):
    return model(**moved(pixart_inputs(**sizes)), return_dict=False)[0].cpu()


def test_a_pipeline_gives_its_twins_latents():
    pipe, twin = (tiny_pipeline("flux2-klein").to(DEVICE) for _ in range(2))
    enable_accel(pipe.transformer, **OPTIONS)
    inputs = moved(tiny_inputs("flux2-klein")) | {"output_type": "latent"}
    got, expected = (each(**inputs, generator=torch.Generator().manual_seed(0))[0].cpu() for each in (pipe, twin))
    assert error(got, expected) < 1e-4
    seen = report(pipe.transformer)
    assert (seen["target"], seen["eager_calls"]) == ("inductor", 0) and seen["compiled_calls"]


def test_changes_a_kept_output_and_a_restart(tmp_path):
    twins = Twins(lambda: pixart().to(DEVICE), step, cache_dir=tmp_path, **OPTIONS)
    block, x = twins.ours.proj_out, torch.randn(2, 16, twins.ours.proj_out.in_features, device=DEVICE)
    with torch.no_grad():
        kept = block(x)
        before = kept.clone()
        block(x + 1)
    assert torch.equal(kept, before)
    assert twins.after(lambda model: model.transformer_blocks[0].ff.net[2].weight.mul_(3)) == 0
    assert twins.after(lambda model: setattr(model.transformer_blocks[0].norm1, "eps", 0.5)) > 0
    assert report(Twins(lambda: pixart().to(DEVICE), step, cache_dir=tmp_path, **OPTIONS).ours)["traces"] == 0


def test_generate_gives_its_twins_tokens():
    twin, inputs = tiny("llama").to(DEVICE), moved(prompt(5, 3)) | {"max_new_tokens": 6}
    model = enable_accel(copy.deepcopy(twin), strict=True, target="inductor")
    assert torch.equal(model.generate(**inputs), twin.generate(**inputs))
    assert report(model)["compiled_calls"]


@pytest.mark.skipif(not ON_GPU, reason="a CPU has no TF32, and transformers does not compile there")
def test_tf32_is_guarded_and_generate_is_left_to_transformers(monkeypatch):
    model = enable_accel(pixart().to(DEVICE), **OPTIONS)
    step(model)
    traces = report(model)["traces"]
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    step(model)
    assert report(model)["traces"] > traces

    twin, inputs = tiny("llama").to(DEVICE), moved(prompt(5)) | {"max_new_tokens": 4}
    model = enable_accel(copy.deepcopy(twin))
    assert torch.equal(model.generate(**inputs), twin.generate(**inputs))
    assert "left to transformers" in str(report(model)["notes"])
