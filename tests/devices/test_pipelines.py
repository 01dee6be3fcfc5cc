"""On emulated devices, pipelines give the CPU's picture from a global seed and do not sync in their loop."""

import functools

import diffusers
import pytest

from accelshim import enable_accel
from accelshim.testing import Refused
from accelshim.testing.pipelines import NAMES, tiny_inputs
from tests.devices import more_pipelines
from tests.devices.pictures import LATENT, assert_portable, assert_same, build, draw, pair, report, use_scheduler
from tests.devices.remote import on

DEVICES = ("neuron", "npu", "mychip")
COMMON = ("DDIM", "DDPM", "PNDM", "EulerAncestralDiscrete", "HeunDiscrete", "DPMSolverMultistep", "UniPCMultistep")
shared_pair = functools.cache(pair)


@on(*DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_every_pipeline(device, name):
    steps = (2, 4) if name == "sdxl-img2img" else (2, 3)
    assert_portable(device, *pair(name, device.device), tiny_inputs(name), steps)


@on(*DEVICES)
@pytest.mark.parametrize("scheduler", COMMON)
@pytest.mark.parametrize("name", ["sdxl-img2img", "pixart-sigma"])
def test_common_schedulers(device, name, scheduler):
    both = shared_pair(name, device.device)
    for pipe in both:
        use_scheduler(pipe, f"{scheduler}Scheduler", **{"skip_prk_steps": True} if scheduler == "PNDM" else {})
    assert_portable(device, *both, tiny_inputs(name) | LATENT, (2, 6) if name == "sdxl-img2img" else (2, 4))


@on("mychip")
@pytest.mark.parametrize("name", more_pipelines.BUILDERS)
def test_more_pipelines(device, name):
    (pipe, inputs), (twin, _) = more_pipelines.build(name), more_pipelines.build(name)
    enable_accel(pipe, device=device.device, compile=False)
    assert_portable(device, pipe, twin, inputs, (2, 3))


@on("mychip")
def test_a_modular_pipeline(device):
    def modular():
        pipe, parts = diffusers.StableDiffusionXLAutoBlocks().init_pipeline(), build("sdxl", "DDPMScheduler").components
        pipe.update_components(**{name: part for name, part in parts.items() if part is not None})
        return pipe

    inputs = tiny_inputs("sdxl") | {"output": "images"}
    assert_portable(device, enable_accel(modular(), device=device.device, compile=False), modular(), inputs, (1, 2))


@on("cuda", "xpu", "mps", alone=True)
def test_the_records_of_the_other_built_in_devices(device):
    name = "qwen-image" if device.record.float64 else "flux"
    pipe, twin = pair(name, device.device, host_rng=device.record.rng or None)
    assert_same(draw(pipe, name), draw(twin, name))
    assert ("float64" in report(pipe)["adapters"]) == (name == "flux")


@on(*DEVICES)
def test_stock_does_not_pass(device):
    """Without this, the tests above could be passing on a device that forbids nothing."""
    with pytest.raises(Refused):
        draw(build("qwen-image").to(device.device), "qwen-image")
    pipe, syncs = build("pixart-sigma", "DDIMScheduler").to(device.device), []
    for steps in (1, 2):
        with device.watch(refuse=False):
            draw(pipe, "pixart-sigma", num_inference_steps=steps, **LATENT)
        syncs.append(len(device.syncs))
    assert syncs[1] > syncs[0]
    assert ("rng" in {event.what for event in device.refusals}) == (device.device.type != "neuron")


@on("mychip")
def test_a_compiled_run(device):
    """Z-Image's blocks use complex numbers and `chunk`, and it calls its timestep `t`."""
    (pipe, inputs), (twin, _) = more_pipelines.build("z-image"), more_pipelines.build("z-image")
    enable_accel(pipe, device=device.device, strict=True)
    assert_portable(device, pipe, twin, inputs | LATENT, (2, 3))
    seen = report(pipe)
    assert seen["target"] == "torch" and seen["compiled_calls"] and not seen["eager_calls"]
    assert seen["fusions"]["complex_as_real"] and seen["fusions"]["split_as_slices"]


@on("neuron")
def test_a_missing_vendor_package_leaves_the_adapters(device):
    pipe, twin = pair("pixart-sigma", device.device, compile=True, strict=True)
    assert_same(draw(pipe, "pixart-sigma", **LATENT), draw(twin, "pixart-sigma", **LATENT))
    seen = report(pipe)
    assert seen["target"] == "torch" and seen["compiled_calls"]
    assert {"host_rng", "host_timesteps", "float64", "complex", "int64"} <= set(seen["adapters"])
    assert any("torch_neuronx" in note["reason"] for note in seen["notes"])
