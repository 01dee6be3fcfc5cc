"""Tiny Llama checkpoints in compressed-tensors' formats, with random weights, beside their eager twins."""

import functools

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.offload import offload_module, set_onload_device
from compressed_tensors.offload.module import remove_module_offload
from compressed_tensors.quantization import QuantizationConfig, QuantizationStatus, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from accelshim import StrictError, enable_accel
from tests.core.twins import Twins, error, report

IDS = torch.randint(3, 128, (32, 2), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def saved(scheme):
        torch.manual_seed(0)
        sizes = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
        model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, eos_token_id=None))
        apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}))
        for layer in model.modules():
            if hasattr(layer, "weight_scale"):
                groups = layer.weight.data.view(*layer.weight_scale.shape, -1)
                scales, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), layer.quantization_scheme.weights)
                layer.weight_scale.data.copy_(scales)
            if hasattr(layer, "input_scale"):
                layer.input_scale.data.fill_(0.02)
        compressor, folder = ModelCompressor.from_pretrained_model(model), tmp_path_factory.mktemp(scheme)
        compressor.compress_model(model)
        model.save_pretrained(folder)
        compressor.update_config(folder)
        return folder

    return lambda scheme: AutoModelForCausalLM.from_pretrained(saved(scheme))


@torch.no_grad()
def logits(model):
    return model(IDS).logits


@torch.no_grad()
def head(model):
    """One quantized layer, on equal inputs."""
    return model.lm_head(torch.randn(4, 3, 128, generator=torch.Generator().manual_seed(0)))


def heads(load, scheme, **options):
    return Twins(lambda: load(scheme), head, before=logits, **options)


def test_plain_generate_is_compiled_from_its_first_call_and_a_token_is_one_program(load):
    def generate(model):
        output = model.generate(IDS, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
        return torch.stack(output.logits)

    pair = Twins(lambda: load("W4A16"), generate)
    assert report(pair.ours)["compiled_calls"] == 5 + 3  # the prompt's regions, and the tokens after the first
    assert pair.after(lambda model: model.model.layers[1].mlp.up_proj.weight.mul_(3)) == 0
    for ours, twin in zip(pair.ours.modules(), pair.twin.modules(), strict=True):
        assert type(ours._parameters) is type(twin._parameters) and ours.forward.__code__ is twin.forward.__code__
    torch.testing.assert_close(pair.ours.state_dict(), pair.twin.state_dict(), rtol=0, atol=0)


def test_changes_to_weights_and_to_the_offload_wrapper_are_followed(load):
    def layer(model):
        return model.model.layers[0].mlp.down_proj

    def assign(model):  # the library copies it into the weight that it has
        layer(model).weight = torch.nn.Parameter(torch.randn(128, 128) / 20)

    def replace(model):
        del layer(model).weight
        layer(model).weight = torch.nn.Parameter(torch.randn(128, 128) / 10)

    def replace_forward(model):
        layer(model)._original_forward_func = lambda self, x: x

    pair = Twins(lambda: load("W8A16"), logits)
    for change in (lambda model: layer(model).weight.data.mul_(2), assign, replace):
        for _ in range(4):  # by then a watch stands in for the guards
            pair.check()
        assert pair.after(change) == 0
    pair.after(replace_forward)


@pytest.mark.parametrize("scheme", ["W8A8", "FP8_DYNAMIC"])
def test_a_model_with_quantized_activations(load, scheme):
    """An activation between two steps may round the other way, which spoils the comparison for that row alone."""
    ours, twin = enable_accel(load(scheme), strict=True), load(scheme)
    errors = sorted(map(error, logits(ours), logits(twin)))
    assert errors[len(errors) * 3 // 4] < 1e-4
    assert (report(ours)["compiled_calls"], report(ours)["eager_calls"]) == (5, 0)


@pytest.mark.parametrize("scheme", ["W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_a_layer_rounds_its_input_as_the_library_does(load, scheme):
    heads(load, scheme).after(lambda model: setattr(model.lm_head, "quantization_enabled", False))


def test_a_weight_that_is_yet_to_be_rounded_is_rounded_and_not_changed(load):
    def unfinish(model):
        model.lm_head.quantization_status = QuantizationStatus.FROZEN
        model.lm_head.weight_scale.mul_(1.37)

    pair = heads(load, "W8A16")
    pair.after(unfinish)
    assert torch.equal(pair.ours.lm_head.weight, pair.twin.lm_head.weight) and "weight" not in vars(pair.ours.lm_head)


def test_a_change_of_the_onload_device_is_followed(load):
    pair = heads(load, "W8A16")
    for _ in range(4):
        pair.check()
    pair.both(lambda model: set_onload_device(model.lm_head, "meta"))
    with pytest.raises(StrictError, match="from another device"):
        head(pair.ours)
    pair.both(lambda model: set_onload_device(model.lm_head, "cpu"))
    pair.check()


def test_a_layer_on_disk_runs_eager_with_a_reason(load, tmp_path):
    def to_disk(model):
        remove_module_offload(model.lm_head)
        offload_module(model.lm_head, "cpu", "disk", offload_dir=str(tmp_path))

    pair = heads(load, "W8A16", strict=False)
    pair.both(to_disk)
    with pytest.warns(match="from disk"):
        pair.check(compiled=False)
    assert report(pair.ours)["eager_calls"] == 1
