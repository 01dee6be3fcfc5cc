"""Where transformers compiles `generate` by itself, it still does. The device's type is simulated: there is no GPU."""

import inspect
from unittest import mock

import pytest
import torch
from transformers import CompileConfig, GenerationMixin, PreTrainedModel

from accelshim import enable_accel
from accelshim.adapters.compat import transformers as compat
from accelshim.adapters.compat.transformers import CACHE
from tests.generate.models import prompt, report, tiny
from tests.releases import needs


class Decided(Exception):
    pass


def decision(model, device_type, **settings):
    """Whether transformers would compile this call, with what, and the settings with which its loop would run."""
    gate = getattr(GenerationMixin, compat.AUTO_COMPILE_GATE)

    def decide(self, model_kwargs, config):
        layers = [(type(layer), layer.is_compileable) for layer in model_kwargs[CACHE].layers]
        raise Decided(gate(self, model_kwargs, config), config.to_dict(), config.compile_config, layers)

    with (
        mock.patch.object(PreTrainedModel, "device", torch.device(device_type)),
        mock.patch.object(GenerationMixin, compat.AUTO_COMPILE_GATE, decide),
        pytest.raises(Decided) as decided,
    ):
        model.generate(**prompt(5), max_new_tokens=3, **settings)
    compiles, config, compile_config, layers = decided.value.args
    return compiles, repr(config), compile_config and vars(compile_config), layers


STATIC = {"cache_implementation": "static"}
CALLS = [STATIC, {}, {**STATIC, "disable_compile": True}, {**STATIC, "compile_config": CompileConfig(mode="default")}]


@pytest.mark.parametrize(
    "device_type",
    ["cuda", "xpu", pytest.param("mps", marks=needs("transformers", "5.27", "it does not compile on MPS"))],
)
@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_the_decision_and_its_settings_are_stocks(device_type, kind):
    model, twin = enable_accel(tiny(kind), strict=True), tiny(kind)
    assert decision(twin, device_type, **STATIC)[0]
    for settings in CALLS:
        assert decision(model, device_type, **settings) == decision(twin, device_type, **settings)
    assert any(f"on {device_type} it is left to transformers" in note["reason"] for note in report(model)["notes"])


def test_where_our_gate_declines_transformers_decides_even_with_a_named_target():
    model, twin = enable_accel(tiny("llama"), target="torch"), tiny("llama")
    model.hf_device_map = twin.hf_device_map = {"model": 0, "lm_head": 1}
    assert decision(model, "cuda", **STATIC) == decision(twin, "cuda", **STATIC)
    assert decision(model, "cuda", **STATIC)[0]


def test_a_named_target_takes_the_call():
    assert not decision(enable_accel(tiny("llama"), target="torch"), "cuda", **STATIC)[0]


def test_the_private_names_of_transformers_are_there():
    model = tiny("llama")
    assert all(getattr(compat, name) is not None for name in compat.NAMES)
    assert inspect.isfunction(getattr(GenerationMixin, compat.AUTO_COMPILE_GATE))
    assert compat.call_config(model, None, {"num_beams": 3}).num_beams == 3
    assert compat.uses_stock_cache(model)
    assert compat.attention_implementation(model.config) == "sdpa"
    assert compat.CACHE in inspect.signature(model.forward).parameters


def test_a_method_that_is_gone_is_reported(monkeypatch):
    monkeypatch.delattr(GenerationMixin, compat.AUTO_COMPILE_GATE)
    notes = report(enable_accel(tiny("llama")))["notes"]
    assert [note["where"] for note in notes] == [f"GenerationMixin.{compat.AUTO_COMPILE_GATE}"]
