"""Every scheduler in diffusers, and runs that start midway or draw noise as they go."""

import functools
import re

import diffusers
import numpy as np
import pytest
import torch

from accelshim import enable_accel, warmup
from accelshim.debug import check_accuracy
from accelshim.testing.pipelines import tiny_inputs
from tests.devices import more_pipelines
from tests.devices.pictures import (
    LATENT,
    assert_portable,
    assert_same,
    build,
    distance,
    draw,
    pair,
    report,
    run,
    use_scheduler,
)
from tests.devices.remote import on
from tests.releases import needs

ALL = {name.removesuffix("Scheduler") for name in dir(diffusers.schedulers) if name.endswith("Scheduler")}
# These fit no tiny pipeline.
LEFT_OUT = {
    *("Amused", "VQDiffusion", "BlockRefinement", "DiscreteDDIM", "EntropyBound"),  # they step on discrete tokens
    "DDPMWuerstchen",  # it takes a batch of timestep ratios, as only the Würstchen and Stable Cascade pipelines give
    *("Helios", "HeliosDMD"),  # they need the stages of Helios's pyramid pipelines
    "Piflow",  # it needs a denoiser that predicts a grid of outputs
    "RFD4Proteina",  # it steps on protein structures
    "ScoreSdeVp",  # it has no `step`, and no pipeline uses it
}
SWEPT = sorted(ALL - LEFT_OUT - more_pipelines.SCHEDULERS)
VARIANTS = [
    ("DPMSolverMultistep", {"thresholding": True}),
    ("DPMSolverMultistep", {"algorithm_type": "sde-dpmsolver++", "use_karras_sigmas": True}),
    ("UniPCMultistep", {"solver_order": 3}),
    ("FlowMatchEulerDiscrete", {"stochastic_sampling": True}),
]
shared_pair = functools.cache(pair)


@needs("diffusers", "0.43", "some of the schedulers are not there")
def test_the_docs_leave_out_only_schedulers_that_exist():
    assert LEFT_OUT and LEFT_OUT | more_pipelines.SCHEDULERS < ALL


@on("mychip")
@pytest.mark.parametrize(("scheduler", "config"), [*((name, {}) for name in SWEPT), *VARIANTS], ids=str)
def test_every_scheduler_matches_stock(device, scheduler, config):
    name = "sd3" if re.match("Flow|LTX|MiniMax", scheduler) else "ddpm" if scheduler == "UnCLIP" else "pixart-sigma"
    inputs = tiny_inputs(name) | ({} if name == "ddpm" else LATENT)
    steps = {"ConsistencyDecoder": (2, 2), "PNDM": (4, 5)}.get(scheduler, (2, 4))
    (pipe, twin), (on_cpu, _) = shared_pair(name, device.device), shared_pair(name, "cpu")
    for each in (pipe, twin, on_cpu):
        each.scheduler = getattr(diffusers.schedulers, f"{scheduler}Scheduler")(**config)
    assert_portable(device, pipe, twin, inputs, steps)
    inputs["num_inference_steps"] = steps[0]
    assert np.array_equal(run(on_cpu, **inputs), run(twin, **inputs))


def sigmas_and_output(pipe, name, **changes):
    sigmas = []

    def note(pipe, index, timestep, tensors):
        sigmas.append(float(pipe.scheduler.sigmas[pipe.scheduler.step_index - 1]))
        return tensors

    return sigmas, draw(pipe, name, callback_on_step_end=note, **LATENT, **changes)


def assert_same_course(pipe, twin, name, **changes):
    (sigmas, got), (expected_sigmas, expected) = (sigmas_and_output(each, name, **changes) for each in (pipe, twin))
    assert sigmas and sigmas == expected_sigmas
    assert_same(got, expected)


@on("neuron")
@pytest.mark.parametrize("scheduler", ["DPMSolverMultistep", "HeunDiscrete", "KDPM2Discrete"])
@pytest.mark.parametrize(("strength", "steps"), [(0.1, 10), (0.5, 4)])
def test_image_to_image_starts_midway(device, scheduler, strength, steps):
    both = shared_pair("sdxl-img2img", device.device)
    for pipe in both:
        use_scheduler(pipe, f"{scheduler}Scheduler", use_karras_sigmas=scheduler == "DPMSolverMultistep")
    assert_same_course(*both, "sdxl-img2img", strength=strength, num_inference_steps=steps)


@on("neuron")
def test_inpainting_and_denoising_start(device):
    assert_same_course(*pair("sdxl-inpaint", device.device), "sdxl-inpaint", strength=0.5, num_inference_steps=4)
    both = pair("sdxl-img2img", device.device, "HeunDiscreteScheduler")
    assert_same_course(*both, "sdxl-img2img", denoising_start=0.5)


@on("neuron")
@pytest.mark.parametrize("on_device", [True, False])
def test_text_image_text_on_one_scheduler_and_then_another(device, on_device):
    texts = pair("sdxl", device.device if on_device else "cpu")
    images = [diffusers.StableDiffusionXLImg2ImgPipeline(**pipe.components) for pipe in texts]
    enable_accel(images[0], compile=False)
    assert_same_course(*texts, "sdxl")
    assert_same_course(*images, "sdxl-img2img")
    assert_same_course(*texts, "sdxl")
    for pipe in texts:
        use_scheduler(pipe, "DPMSolverMultistepScheduler")
    assert_same_course(*texts, "sdxl")


@on("neuron")
def test_a_pipeline_that_slices_its_timesteps_and_sets_no_index(device):
    both = pair("sdxl-img2img", device.device)
    for pipe in both:
        pipe.get_timesteps = lambda steps, *args, pipe=pipe, **kwargs: (pipe.scheduler.timesteps[2:], steps - 2)
    assert_same_course(*both, "sdxl-img2img")


def test_a_repeated_first_timestep_no_longer_runs_off_the_end():
    pipe, twin = pair("pixart-sigma", "cpu")
    asked = {"timesteps": [900, 900, 300], "num_inference_steps": None}
    for each in (pipe, twin):
        use_scheduler(each, "EulerDiscreteScheduler")
    with pytest.raises(IndexError):
        draw(twin, "pixart-sigma", **asked)
    assert_same(draw(pipe, "pixart-sigma", **asked), draw(twin, "pixart-sigma", **asked | {"timesteps": [900, 300]}))


def test_a_pipelines_own_call_survives_a_scheduler_without_the_method():
    members = dict(vars(diffusers.FlowMatchEulerDiscreteScheduler))
    del members["set_begin_index"]
    without = type("Without", diffusers.FlowMatchEulerDiscreteScheduler.__bases__, members)
    pipe, twin = pair("flux", "cpu")
    expected = draw(twin, "flux")
    pipe.scheduler, twin.scheduler = (without.from_config(twin.scheduler.config) for _ in range(2))
    with pytest.raises(AttributeError, match="set_begin_index"):
        draw(twin, "flux")
    assert_same(draw(pipe, "flux"), expected)
    assert not hasattr(pipe.scheduler, "set_begin_index")


def generators(kind):
    seeded = [torch.Generator().manual_seed(seed) for seed in (5, 6)]
    return {"one": seeded[0], "list": seeded, "global": None}[kind]


def noise_and_states(pipe, kind, before=lambda generator: None):
    """An ancestral run's output, and the state in which it leaves each source of noise."""
    generator = generators(kind)
    inputs = tiny_inputs("pixart-sigma") | LATENT | {"num_images_per_prompt": 2, "generator": generator}
    torch.manual_seed(0)
    before(inputs)
    output = pipe(**inputs)[0].cpu().numpy()
    sources = [torch.default_generator, *(generator if kind == "list" else [generator] * (kind == "one"))]
    return output, torch.cat([source.get_state() for source in sources])


@on("neuron")
@pytest.mark.parametrize("on_device", [True, False])
def test_ancestral_noise_is_the_same_cold_and_warm(device, on_device, tmp_path):
    place, scheduler = device.device if on_device else "cpu", "EulerAncestralDiscreteScheduler"
    twin = build("pixart-sigma", scheduler)
    options = {"device": place, "target": "torch", "strict": True, "cache_dir": tmp_path}
    cold, warm = (enable_accel(build("pixart-sigma", scheduler), **options) for _ in range(2))
    outputs = {}

    def assert_as_twin(pipe, kind, *before):
        (got, states), (outputs[kind], expected) = noise_and_states(pipe, kind, *before), noise_and_states(twin, kind)
        assert_same(got, outputs[kind])
        assert torch.equal(states, expected)

    for pipe in (cold, warm):
        for kind in ("global", "one", "list"):
            assert_as_twin(pipe, kind)
    assert report(cold)["traces"] and not report(warm)["traces"]
    for kind in outputs:
        assert_as_twin(warm, kind, lambda inputs: warmup(warm, **inputs))
    with check_accuracy(tmp_path):
        assert_as_twin(warm, "global")
    assert distance(outputs["one"], outputs["list"]) > 0.1 < distance(outputs["one"], outputs["global"])
