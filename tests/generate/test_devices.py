"""generate on the emulated devices, and on the stand-ins for the vendors' compilers. None of this is hardware."""

import os
from unittest import mock

import torch
from transformers import CompileConfig

from accelshim import enable_accel
from accelshim.testing.stand_ins import stand_in
from tests.devices.remote import on
from tests.generate import true_input
from tests.generate.models import agree, assert_same, generate, pair, prompt, report

SAMPLED = {"do_sample": True, "top_p": 0.9, "max_new_tokens": 12}


def assert_fixed_shapes(device, kind, inputs, windows=0, **settings):
    """Sampling gives the CPU's tokens. After the second token a shape is new only where a sliding window fills."""
    place, counts = device.device, []
    model, twin = pair(kind, {"device": place})

    def count(ids, scores):
        counts.append(len(device.new_shapes))
        return scores

    given = {name: value.to(place) for name, value in inputs.items()}
    with device.watch(forget_shapes=True):
        ours = generate(model, given, cache_implementation="static", logits_processor=[count], **SAMPLED, **settings)
        assert len({*counts[1:], len(device.new_shapes)}) == 1 + windows
    assert ours.sequences.device.type == ours.logits[0].device.type == place.type
    assert_same(ours, generate(twin, inputs, **SAMPLED))
    assert report(model)["eager_calls"] == 0 and report(model)["compiled_calls"] >= 12
    return model, twin


@on("neuron", "npu")
def test_no_new_shape_after_the_second_token(device):
    kind, windows = ("gemma2", 1) if device.device.type == "npu" else ("llama", 0)
    assert_fixed_shapes(device, kind, prompt(5, 3), windows)


@on("neuron")
def test_an_encoder_and_a_decoder(device):
    assert_fixed_shapes(device, "t5", prompt(5, 3))


@on("npu")
def test_a_new_prompt_length_in_a_bucket_is_no_new_shape(device):
    model, twin = pair("llama", {"device": device.device, "disable": ["warm_start"]})
    agree(model, twin, prompt(20))
    with device.watch():
        agree(model, twin, prompt(40), max_new_tokens=9)
        assert device.new_shapes == []
    assert report(model)["traces"] == 4  # the block and the code around it, for a prompt and for a token


@on("neuron")
def test_the_model_gets_its_true_input(device):
    for name in true_input.CASES:
        true_input.compare(name, lambda model: enable_accel(model, device=device.device))


@on("neuron", alone=True)
def test_the_neuron_stand_in(device, tmp_path):
    os.environ["TORCH_NEURONX_NEFF_CACHE_DIR"] = str(tmp_path)
    log = stand_in("torch_neuronx")
    model, twin = assert_fixed_shapes(device, "llama", prompt(5))
    agree(model, twin, prompt(9), compile_config=CompileConfig())
    assert report(model)["target"] == "neuron" and len(log.builds) == 2

    off, _ = pair("llama", {"device": "neuron", "compile": False})
    assert_same(generate(off, prompt(5), cache_implementation="static"), generate(twin, prompt(5)))
    assert len(log.builds) == 2  # transformers' own gate would have said yes
    with mock.patch.object(type(model), "get_compiled_call", return_value=model.__call__) as stock_compile:
        generate(model, prompt(5), cache_implementation="static", output_attentions=True)
    assert stock_compile.called  # where our gate declines, that gate decides


@on("npu", alone=True)
def test_the_mindie_stand_in(device):
    log = stand_in("mindiesd")
    model, twin = assert_fixed_shapes(device, "llama", prompt(5), compile_config=CompileConfig())
    builds = len(log.builds)
    for weight in (*model.parameters(), *twin.parameters()):
        with torch.no_grad():
            weight.mul_(1.5)
    agree(model, twin, prompt(9))
    assert report(model)["target"] == "mindie" and len(log.builds) == builds
    assert builds == 2 * 3  # a prompt and a token, each cut at its two calls of the attention kernel
