"""Modular pipelines, other schedulers, and folders that hold only a part of a pipeline."""

import json
from pathlib import Path

import diffusers
import huggingface_hub
import pytest
import torch

from accelshim import accel_report, enable_accel, warmup
from accelshim.cli import loading, schedulers
from accelshim.testing.pipelines import tiny_inputs, tiny_pipeline
from tests.cli.support import levels_apart, stock

CALL = {"prompt": "a lighthouse", "num_inference_steps": 2, "height": 16, "width": 16}
WORDS = ("--prompt", "a lighthouse", "--steps", 2, "--size", 16)


def modular(name="sdxl", blocks="StableDiffusionXLAutoBlocks"):
    pipe, parts = getattr(diffusers, blocks)().init_pipeline(), tiny_pipeline(name).components
    pipe.update_components(**{key: part for key, part in parts.items() if part is not None and key in pipe.components})
    return pipe


def drawn(pipe, **call):
    return pipe(**CALL | call, generator=torch.Generator().manual_seed(0), output="images")[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    modular().save_pretrained(path := str(tmp_path_factory.mktemp("modular")))
    return path


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Where the files of example/model go, in a hub cache made here. The network is off."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (refs := tmp_path / "hub/models--example--model/refs").mkdir(parents=True)
    (refs / "main").write_text(commit := "0" * 40)
    return refs.parent / "snapshots" / commit


def test_a_modular_pipeline_runs_compiled(accelshim, monkeypatch):
    modular("flux", "FluxAutoBlocks").save_pretrained("model")
    pipes, load = [], loading.load_pipeline
    monkeypatch.setattr(loading, "load_pipeline", lambda args: pipes.append(load(args)) or pipes[0])
    words = (*WORDS, "--set", "max_sequence_length=20", "--strict", "--target", "torch", "--quiet")
    result = accelshim("run", "model", *words)
    assert (result.status, result.out) == (0, "out.png\n") and "2/2" not in result.err, result.err
    assert levels_apart("out.png", drawn(modular("flux", "FluxAutoBlocks"), max_sequence_length=20)) <= 1
    assert accel_report(pipes[0]).to_dict()["compiled_calls"] > 0


def test_a_modular_pipeline_takes_a_picture_a_scheduler_and_its_guider_s_settings(accelshim, folder):
    (image := tiny_inputs("sdxl-img2img")["image"]).save("start.png")
    words = ("--image", "start.png", "--set", "strength=1.0", "--set", "guidance_scale=2.5", "--no-compile")
    result = accelshim("run", folder, *WORDS, *words, "--scheduler", "DDIMScheduler")
    assert result.status == 0, result.err
    pipe = modular()
    scheduler = diffusers.DDIMScheduler.from_config(diffusers.DDIMScheduler.load_config(folder, subfolder="scheduler"))
    pipe.update_components(scheduler=scheduler)
    usual = drawn(pipe, image=image, strength=1.0)
    pipe.update_components(guider=diffusers.ClassifierFreeGuidance(guidance_scale=2.5))
    assert levels_apart("out.png", drawn(pipe, image=image, strength=1.0)) == 0 < levels_apart("out.png", usual)


def test_a_modular_repository_whose_components_are_elsewhere(accelshim, folder, hub):
    hub.mkdir(parents=True)
    index = Path(folder, "modular_model_index.json").read_text()
    (hub / "modular_model_index.json").write_text(index)
    result = accelshim("run", "example/model", *WORDS, "--no-compile")
    assert result.status == 0, result.err
    assert levels_apart("out.png", drawn(modular())) == 0

    broken = json.loads(index)
    broken["unet"][2]["subfolder"] = "gone"
    (hub / "modular_model_index.json").write_text(json.dumps(broken))
    result = accelshim("run", "example/model", *WORDS)
    assert result.status == 2 and f"The unet of example/model cannot be loaded from {folder}" in result.err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--offload", "model"], "leave out --offload"),
        (["--set", "guidance_scal=2"], "Did you mean 'guidance_scale'"),
        (["--set", "start=2.0"], "ClassifierFreeGuidance refused --set start"),
    ],
)
def test_bad_input_for_a_modular_pipeline(accelshim, folder, words, message):
    result = accelshim("run", folder, *WORDS, *words)
    assert result.status == 2 and message in result.err, result.err


@pytest.mark.parametrize(("name", "scheduler"), [("sdxl", "LCMScheduler"), ("sana", "UniPCMultistepScheduler")])
def test_another_scheduler(accelshim, name, scheduler):
    result = accelshim("run", f"tiny:{name}", "--scheduler", scheduler, "--no-compile")
    assert result.status == 0, result.err
    pipe = tiny_pipeline(name)
    pipe.scheduler = getattr(diffusers, scheduler).from_config(pipe.scheduler.config)
    expected = pipe(**tiny_inputs(name) | {"output_type": "pil"}, generator=torch.Generator().manual_seed(0))[0][0]
    assert levels_apart("out.png", expected) == 0 < levels_apart("out.png", stock(name))


@pytest.mark.parametrize(
    ("name", "scheduler", "message"),
    [
        ("sdxl", "EulerDiscrete", "Did you mean 'EulerDiscreteScheduler'"),
        ("sdxl", "AutoencoderKL", "Unknown scheduler"),
        ("sdxl", "FlowMatchEulerDiscreteScheduler", "not compatible"),
        ("sana", "DDIMScheduler", "not compatible"),  # diffusers lists it as compatible, but Sana is a flow model
        ("flux", "FlowMatchHeunDiscreteScheduler", "not compatible"),  # it cannot shift by the picture's size
        ("ddpm", "EulerDiscreteScheduler", "not compatible"),
    ],
)
def test_a_scheduler_that_does_not_fit_gets_the_choices(accelshim, name, scheduler, message):
    result = accelshim("run", f"tiny:{name}", "--scheduler", scheduler)
    assert result.status == 2 and message in result.err, result.err
    assert result.err.endswith(f"Valid choices: {', '.join(schedulers.choices(tiny_pipeline(name)))}.\n")


def test_a_language_model_has_no_scheduler(accelshim):
    Path("config.json").write_text('{"model_type": "llama"}')
    for words in (["run", "--prompt", "a"], ["export", "--prompt-lengths", 4, "--out", "package"]):
        result = accelshim(words[0], ".", *words[1:], "--scheduler", "DDIMScheduler")
        assert result.status == 2 and "language model" in result.err and "leave out --scheduler" in result.err


@pytest.mark.parametrize(
    ("part", "what"), [("vae", "a VAE (AutoencoderKL)"), ("unet", "a diffusers model (UNet2DConditionModel)")]
)
def test_a_part_of_a_pipeline_is_named(accelshim, hub, part, what):
    getattr(tiny_pipeline("sdxl"), part).save_config(hub)
    for model in (hub, "example/model"):
        for command, *words in (
            ["run"],
            ["bench"],
            ["export", "--out", "package"],
            ["export", "--out", "package", "--prompt-lengths", 4],
        ):
            result = accelshim(command, model, *words)
            assert result.status == 2 and f"{model} holds {what}" in result.err, result.err


def test_warmup_gives_a_modular_pipeline_a_prompt_and_few_steps():
    pipe, steps = enable_accel(modular(), compile=False), []
    pipe.unet.register_forward_hook(lambda *_: steps.append(None))
    warmup(pipe, height=16, width=16)
    assert len(steps) == 2 * 2  # with and without the prompt
