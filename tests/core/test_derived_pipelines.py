"""Acceleration follows a pipeline through `from_pipe`, and leaves LoRA hotswapping as it is."""

import gc

import diffusers
import peft
import pytest
import torch

from accelshim import AccelError, accel_report, disable_accel, enable_accel
from accelshim.adapters.base import subject_of
from accelshim.testing.pipelines import tiny_inputs, tiny_pipeline
from tests.core.twins import error, picture, report

OPTIONS = {"strict": True, "target": "torch"}


def test_a_pipeline_from_an_enabled_one_is_enabled_with_its_new_components():
    def derive(source):
        torch.manual_seed(0)
        controlnet = diffusers.ControlNetModel.from_unet(source.unet, conditioning_embedding_out_channels=(8, 8))
        return diffusers.AutoPipelineForText2Image.from_pipe(source, controlnet=controlnet.eval())

    pipe, twin = derive(enable_accel(tiny_pipeline("sdxl"), **OPTIONS)), derive(tiny_pipeline("sdxl"))
    gc.collect()
    call = {"image": tiny_inputs("sdxl-img2img")["image"], "num_inference_steps": 1}
    assert error(picture(pipe, "sdxl", **call), picture(twin, "sdxl", **call)) < 1e-4
    found = report(pipe)
    assert found["target"] == "torch" and all(found["shares"][name]["eager"] < 0.1 for name in ("unet", "controlnet"))
    with pytest.raises(AccelError, match="is not accelerated"):
        accel_report(twin)


def test_only_from_pipe_passes_it_on():
    source = enable_accel(tiny_pipeline("ddpm"), **OPTIONS)
    derived, built = diffusers.DDIMPipeline.from_pipe(source), diffusers.DDIMPipeline(**source.components)
    assert subject_of(derived).options == subject_of(source).options and subject_of(built) is None
    disable_accel(source)
    assert subject_of(diffusers.DDIMPipeline.from_pipe(source)) is None
    assert subject_of(diffusers.DDPMPipeline.from_pipe(derived)) is not None


def test_loras_are_hotswapped(tmp_path):
    for rank in (2, 4):
        source = tiny_pipeline("flux")
        source.transformer.add_adapter(peft.LoraConfig(r=rank, target_modules=["to_v"], init_lora_weights=False))
        layers = peft.get_peft_model_state_dict(source.transformer)
        source.save_lora_weights(tmp_path / str(rank), transformer_lora_layers=layers)
    pipes, traces = (enable_accel(tiny_pipeline("flux"), **OPTIONS), tiny_pipeline("flux")), []
    for pipe in pipes:
        pipe.enable_lora_hotswap(target_rank=8)
    for rank in (2, 4):
        for pipe in pipes:
            pipe.load_lora_weights(tmp_path / str(rank), adapter_name="style", hotswap=rank == 4)
        assert error(*(picture(pipe, "flux") for pipe in pipes)) < 1e-4
        traces.append(report(pipes[0])["traces"])
    assert traces[0] == traces[1] and report(pipes[0])["compiled_share"] > 0.9
