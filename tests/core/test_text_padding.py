"""Text encoders at many lengths."""

import copy

import pytest
import torch
import transformers

from accelshim import enable_accel
from accelshim.compiler.backend import ProgramLoader
from tests.core.twins import error, report
from tests.generate.models import prompt

SIZES = {"vocab_size": 97, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}


def pair(cls, **settings):
    twin = cls(cls.config_class(**SIZES, **settings)).eval()
    return enable_accel(copy.deepcopy(twin), target="torch", strict=True), twin


@torch.no_grad()
def agree(ours, twin, length):
    inputs = prompt(length, length - 2, seed=length)
    got, expected = ours(**inputs), twin(**inputs)
    assert type(got) is type(expected) and got.keys() == expected.keys()
    for key, value in expected.items():
        assert error(got[key], value) < 1e-4 and got[key].stride() == value.stride()


@pytest.mark.parametrize("cls", [transformers.BertModel, transformers.RobertaForQuestionAnswering])
def test_many_lengths_cost_few_builds(cls, monkeypatch):
    loads, load = [], ProgramLoader.load
    monkeypatch.setattr(ProgramLoader, "load", lambda *args: loads.append(args) or load(*args))
    ours, twin = pair(cls, max_position_embeddings=44)
    for length in range(4, 43):
        agree(ours, twin, length)
    assert len(loads) == 3 * (2 + 3), "three regions, at two exact lengths and at 16, 32 and 44"
    assert (report(ours)["eager_calls"], report(ours)["compiled_calls"]) == (0, 3 * 39)

    seen = []
    ours.base_model.encoder.register_forward_hook(lambda module, args, output: seen.append(output[0].shape[1]))
    agree(ours, twin, 9)
    assert seen == [9]


def test_a_model_that_pools_its_last_token_is_not_padded():
    ours, twin = pair(transformers.SiglipTextModel, bos_token_id=1, eos_token_id=2)
    for length in range(4, 9):
        agree(ours, twin, length)
    assert any("padding would change" in note["reason"] for note in report(ours)["notes"])
