"""What adapters/compat/diffusers.py assumes of diffusers and accelerate, and what happens when a method has gone."""

import functools
import inspect
import subprocess
import sys

import accelerate
import diffusers
import pytest
import torch

from accelshim import accel_report, enable_accel
from accelshim.adapters.compat import diffusers as compat
from accelshim.testing.pipelines import tiny_inputs, tiny_pipeline
from tests.releases import older_than


def test_importing_it_imports_no_model_library():
    code = f"import sys, {compat.__name__}; sys.exit(bool({{'diffusers', 'accelerate'}} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_sdpa_back_ends_exist_and_pass_on_the_mask():
    dispatch = compat.attention_dispatch()
    assert {backend.value for backend in dispatch.AttentionBackendName} >= set(compat.SDPA_BACKENDS)
    x, mask = torch.randn(1, 5, 2, 4), torch.tensor([[[[True, True, True, False, False]]]])
    found = dispatch.dispatch_attention_fn(x, x, x, mask, backend=dispatch.AttentionBackendName("_native_math"))
    heads = x.transpose(1, 2)
    expected = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, mask)
    torch.testing.assert_close(found.transpose(1, 2), expected)


def test_the_brownian_tree_takes_a_sample_first():
    diffusers.DPMSolverSDEScheduler()
    assert list(inspect.signature(compat.brownian_tree()).parameters)[:3] == ["x", "t0", "t1"]


def test_repeated_blocks_are_class_names():
    assert "FluxTransformerBlock" in compat.repeated_blocks(tiny_pipeline("flux").transformer)
    assert compat.repeated_blocks(torch.nn.Linear(1, 1)) == []


def test_each_offloading_hook_names_its_device():
    if older_than("diffusers", "0.43") and torch.accelerator.current_accelerator() is None:
        pytest.skip("stock's group offloading raises there on a CPU build of torch")
    place = torch.device("cpu")
    plain, offloaded, chained, grouped = (torch.nn.Sequential(torch.nn.Linear(2, 2)) for _ in range(4))
    accelerate.cpu_offload_with_hook(offloaded, place)
    accelerate.hooks.add_hook_to_module(chained, accelerate.hooks.ModelHook())
    accelerate.hooks.add_hook_to_module(chained, accelerate.hooks.CpuOffload(place), append=True)
    diffusers.hooks.apply_group_offloading(grouped, place, num_blocks_per_group=1)
    assert [compat.onload_device(module) for module in (plain, offloaded, chained, grouped)] == [None, *[place] * 3]
    assert compat.accelerate_hook(offloaded) is not None
    assert compat.accelerate_hook(plain) is None


def unwrapped(pipe):
    return {note["where"] for note in accel_report(pipe).to_dict()["notes"] if "could not wrap" in note["reason"]}


@pytest.mark.parametrize("name", ["flux", "ddpm"])
def test_a_method_that_a_class_need_not_have_is_no_news(name):
    pipe = enable_accel(tiny_pipeline(name), compile=False)
    pipe(**tiny_inputs(name))
    assert unwrapped(pipe) == set()


def test_a_method_that_cannot_be_wrapped_is_reported(monkeypatch):
    pipe = tiny_pipeline("flux")
    monkeypatch.setattr(type(pipe), "encode_prompt", functools.partialmethod(type(pipe).encode_prompt))
    pipe.scheduler.step = pipe.scheduler.step
    monkeypatch.delattr(type(pipe.scheduler), "step")
    enable_accel(pipe, compile=False)(**tiny_inputs("flux"))
    assert unwrapped(pipe) == {"FluxPipeline.encode_prompt", "FlowMatchEulerDiscreteScheduler.step"}
