"""`load_gguf` gives the model that was converted, or refuses the file by the name of what it cannot use."""

import pytest
import torch
import transformers

from accelshim import AccelError, load_gguf
from accelshim.adapters.weights.gguf.architectures import ARCHITECTURES
from benchmarks import gguf_converter
from tests.core.twins import error
from tests.weights.gguf_models import IDS, MODELS, logits, make, unpack, write

_RENAMED = {"qwen2vl": "qwen 2", "qwen3vl": "qwen 3 with yarn", "qwen3vlmoe": "qwen 3 moe"}


def load(path, **settings):
    return load_gguf(path.parent, path.name, **settings)


@pytest.mark.parametrize("name", MODELS)
def test_it_is_the_model_that_was_converted(tmp_path, name):
    original = make(name)
    model = load(write(original, tmp_path / "model.gguf"))
    assert error(logits(model), logits(original)) < 1e-4
    assert model.state_dict().keys() == original.state_dict().keys()


def test_each_architecture_has_a_model():
    class Stub:
        def __init__(self, kind):
            self.config = transformers.CONFIG_MAPPING[kind]

    tested = {gguf_converter.architecture_of(Stub(kind)) for kind, _ in MODELS.values()}
    assert tested | {*_RENAMED, "t5encoder"} == ARCHITECTURES.keys()


@pytest.mark.parametrize("architecture", _RENAMED)
def test_the_language_model_of_a_vision_model(tmp_path, architecture):
    def change(keys, tensors):
        keys |= {"rope.dimension_sections": [2, 3, 3, 0], "n_deepstack_layers": 1}

    original = make(_RENAMED[architecture])
    path = write(original, tmp_path / "model.gguf", change=change, architecture=architecture)
    assert error(logits(load(path)), logits(original)) < 1e-4


def test_an_encoder(tmp_path):
    def change(keys, tensors):
        for name in [name for name in tensors if not name.startswith(("enc.", "token_embd."))]:
            del tensors[name]

    original = make("umt5")
    model = load(write(original, tmp_path / "model.gguf", change=change, architecture="t5encoder"))
    assert error(model(IDS).last_hidden_state, original.encoder(IDS).last_hidden_state) < 1e-4


@pytest.mark.parametrize(
    ("name", "format", "changes"),
    [
        *[(name, "q8_0", {}) for name in ("llama", "gemma 4 moe", "qwen 3 next", "falcon 40b", "gpt 2", "flan t5")],
        ("gpt 2", "f16", {}),
        ("qwen 3.5 moe", "q5_0", {}),
        ("qwen 3.5", "q4_k", {"linear_num_value_heads": 4, "linear_value_head_dim": 64}),  # a block spans heads
    ],
)
def test_packed_weights_are_moved_as_their_values_are(tmp_path, name, format, changes):
    path = write(make(name, **changes), tmp_path / "model.gguf", format)
    model = load(path, dtype=torch.float32)
    assert error(logits(model), logits(load(unpack(path, tmp_path / "floats.gguf")))) < 1e-4
    assert changes or sum(weight.nbytes for weight in model.parameters()) <= 1.01 * path.stat().st_size


@pytest.mark.parametrize(("gate", "up"), [("q4_0", "iq4_nl"), ("q4_0", "q8_0"), ("bf16", "q5_1")])
def test_gate_and_up_experts_of_two_types(tmp_path, gate, up):
    path = write(make("qwen 3 moe"), tmp_path / "model.gguf", lambda name: up if "up_exps" in name else gate)
    assert error(logits(load(path)), logits(load(unpack(path, tmp_path / "floats.gguf")))) < 1e-4


def fuse_attention(keys, tensors):
    for layer in range(2):
        for ending in ("weight", "bias"):
            parts = [tensors.pop(f"blk.{layer}.attn_{part}.{ending}") for part in "qkv"]
            tensors[f"blk.{layer}.attn_qkv.{ending}"] = torch.cat(parts)


def add_a_prediction_block(keys, tensors):
    keys |= {"block_count": 3, "nextn_predict_layers": 1}
    tensors["blk.2.nextn.enorm.weight"] = torch.ones(64)


def use_the_old_key_for_scaling(keys, tensors):
    del keys["rope.scaling.type"]
    keys["rope.scale_linear"] = keys.pop("rope.scaling.factor")


def add_idle_keys(keys, tensors):
    keys |= {"expert_count": 0, "attention.causal": True, "rope.scaling.type": "none", "rope.scaling.factor": 4.0}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama with biases", fuse_attention),
        ("phi 2", fuse_attention),
        ("qwen 3.5", add_a_prediction_block),
        ("gemma 4", lambda keys, tensors: tensors.update({"blk.3.attn_k.weight": torch.ones(128, 64)})),
        ("llama with linear scaling", use_the_old_key_for_scaling),
        ("qwen 2", add_idle_keys),
    ],
)
def test_other_ways_to_write_the_same_model(tmp_path, name, change):
    original = make(name)
    assert error(logits(load(write(original, tmp_path / "model.gguf", change=change))), logits(original)) < 1e-4


def test_the_first_files_of_qwen3_next(tmp_path):
    def change(keys, tensors):
        del tensors["blk.0.attn_qkv.weight"], tensors["blk.0.attn_gate.weight"]
        tensors["blk.0.ssm_in.weight"] = original.model.layers[0].linear_attn.in_proj_qkvz.weight

    original = make("qwen 3 next")
    assert error(logits(load(write(original, tmp_path / "model.gguf", change=change))), logits(original)) < 1e-4


def test_a_bias_that_llama_lacks_is_zero(tmp_path):
    original = make("llama with biases")
    original.model.layers[0].self_attn.o_proj.bias.data.zero_()
    path = write(original, tmp_path / "model.gguf", change=lambda _, tensors: tensors.pop("blk.0.attn_output.bias"))
    assert error(logits(load(path)), logits(original)) < 1e-4


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "message"),
    [
        ("llama", {"logit_scale": 2.0}, {}, "sets llama.logit_scale to 2.0"),
        ("llama", {"attention.causal": False}, {}, "sets llama.attention.causal to False"),
        ("llama", {"rope.dimension_count": 16}, {}, "sets llama.rope.dimension_count to 16"),
        ("llama", {"rope.scaling.type": "later"}, {}, "sets llama.rope.scaling.type to later"),
        ("llama 3", {"rope.scaling.factor": 2.0}, {}, "sets llama.rope.scaling.factor to 2.0"),
        ("qwen 3 moe", {"expert_weights_scale": 2.5}, {}, "sets qwen3moe.expert_weights_scale to 2.5"),
        ("llama", {"attention.head_count": [4, 2]}, {}, "make no llama model"),
        ("llama", {}, {"blk.0.attn_q_norm.weight": torch.ones(32)}, "such as blk.0.attn_q_norm.weight"),
        ("llama", {}, {"blk.2.attn_norm.weight": torch.ones(64)}, "such as blk.2.attn_norm.weight"),
        ("gpt 2", {}, {"rope_freqs.weight": torch.ones(8)}, "such as rope_freqs.weight"),
        ("llama", {}, {"rope_freqs.weight": torch.ones(8)}, "8 values in rope_freqs.weight"),
        ("llama", {}, {"blk.1.ffn_up.weight": torch.ones(64, 96)}, "shape for blk.1.ffn_up.weight"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(tmp_path, name, keys, tensors, message):
    path = write(make(name), tmp_path / "model.gguf", change=lambda a, b: (a.update(keys), b.update(tensors)))
    with pytest.raises(AccelError, match=message):
        load(path)
