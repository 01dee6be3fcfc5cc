"""`load_gguf`, beside the dense model that transformers makes of the same file."""

import copy
import pickle

import gguf
import peft
import pytest
import torch
import transformers

from accelshim import AccelError, enable_accel, load_gguf
from benchmarks import gguf_files
from tests.core.twins import error, report
from tests.generate.models import generate, prompt, tiny

SIZES = {"hidden_size": 64, "intermediate_size": 256, "head_dim": 16, "num_key_value_heads": 2}


def write(folder, kind="llama", format="q4_0", **settings):
    model, path = tiny(kind, **{**SIZES, **settings}), folder / "model.gguf"
    architecture = {"gemma3_text": "gemma3", "qwen3_moe": "qwen3moe"}.get(kind, kind)
    writer, tensors = gguf_files.language_writer(model, path, architecture)
    if kind == "gpt2":  # whose layers hold their weights transposed
        tensors = {name: x.T if name.startswith("blk") and x.ndim == 2 else x for name, x in tensors.items()}
        writer.add_token_list([f"w{i}" for i in range(model.config.vocab_size)])
    if kind == "gemma3_text":
        tensors = {name: x + 1 if "norm" in name else x for name, x in tensors.items()}
    if kind == "qwen3_moe":
        writer.add_expert_count(4), writer.add_expert_used_count(2), writer.add_expert_feed_forward_length(768)
        for number, layer in enumerate(model.model.layers):
            experts = layer.mlp.experts
            parts = dict(
                zip(("gate", "up", "down"), (*experts.gate_up_proj.chunk(2, 1), experts.down_proj), strict=True)
            )
            tensors = {
                name: x for name, x in tensors.items() if x is not experts.gate_up_proj and x is not parts["down"]
            }
            tensors |= {f"blk.{number}.ffn_{name}_exps.weight": x for name, x in parts.items()}
    if kind == "lfm2":  # which transformers reads with its newer loader
        del writer.kv_data[0]["lfm2.attention.head_count_kv"]
        writer.add_head_count_kv([0, 2]), writer.add_layer_norm_rms_eps(1e-5), writer.add_rope_freq_base(1e6)
        writer.add_shortconv_l_cache(3), writer.add_token_list([f"w{i}" for i in range(model.config.vocab_size)])
        tensors = {name: x.squeeze(1) if x.ndim == 3 else x for name, x in tensors.items()}
    gguf_files.write(writer, tensors, format)
    return path


def dense(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)


def logits(model):
    return torch.stack(generate(model, prompt(9), pad_token_id=0, eos_token_id=None).logits)


def size(model):
    return sum(weight.nbytes for weight in model.parameters())


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write(tmp_path_factory.mktemp("a folder"), tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("kind", "format", "settings"),
    [
        ("llama", "q6_k", {"hidden_size": 256, "head_dim": 64}),
        ("gpt2", "q8_0", {"max_position_embeddings": 1024}),
        ("gemma3_text", "q5_0", {}),
        ("qwen3_moe", "q4_1", {"num_experts": 4, "num_experts_per_tok": 2}),
        ("lfm2", "q8_0", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    ],
)
def test_it_gives_the_dense_models_logits_eager_and_compiled(tmp_path, kind, format, settings):
    path = write(tmp_path, kind, format, **settings)
    model, expected = load_gguf(tmp_path, path.name), logits(twin := dense(path))
    assert type(model) is type(twin) and model.state_dict().keys() == twin.state_dict().keys()
    assert size(model) <= path.stat().st_size
    assert error(logits(model), expected) < 1e-4
    assert error(logits(enable_accel(model, strict=True)), expected) < 1e-4
    found = report(model)
    assert not found["fallbacks"] and found["compiled_share"] > 0.95 and found["fusions"]["packed_weight"] > 0


def test_decoding_in_int8_multiplies_the_blocks(llama):
    model, expected = (
        enable_accel(load_gguf(llama.parent, llama.name), strict=True, precision="int8"),
        logits(dense(llama)),
    )
    assert 1e-4 < error(logits(model)[:2], expected[:2]) < 5e-2
    assert report(model)["fusions"]["int8_blocks"] > 10


def test_a_lora_and_changed_weights(llama):
    models = enable_accel(load_gguf(llama.parent, llama.name), strict=True), dense(llama)

    def reverse(model):
        stored = model.state_dict()["model.layers.0.mlp.up_proj.weight"]
        stored.copy_(stored.flip(0))

    def make_dense(model):
        layer = model.model.layers[1].mlp.down_proj
        layer.weight = torch.nn.Parameter(layer.weight * 2)

    def add_lora(model):
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False), model).eval()

    last = logits(models[0])
    for change in (reverse, make_dense, add_lora):
        for model in models:
            torch.manual_seed(0)
            change(model)
        now = logits(models[0])
        assert error(now, logits(models[1])) < 1e-4 < error(now, last)
        last = now
    assert not report(models[0])["fallbacks"]
    with pytest.raises(AccelError, match="Leave a LoRA unmerged"):
        models[0].model.layers[0].self_attn.q_proj.merge()
    assert torch.equal(logits(models[0]), last)


def test_copies_and_other_dtypes(llama):
    model = load_gguf(llama.parent, llama.name)
    assert model.lm_head.state_dict()["weight"].data_ptr() == model.state_dict()["model.embed_tokens.weight"].data_ptr()
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(other), logits(model))
    for half in (load_gguf(llama.parent, llama.name, dtype="bfloat16"), copy.deepcopy(model).to(torch.bfloat16)):
        assert half.dtype is half.lm_head.weight.dtype is torch.bfloat16
        assert error(logits(half)[0], logits(model)[0]) < 0.1


def test_a_file_of_floats_keeps_their_type(tmp_path):
    assert load_gguf(tmp_path, write(tmp_path, format="bf16").name).dtype is torch.bfloat16


def another(path, architecture, **tensors):
    gguf_files.write(
        gguf.GGUFWriter(path, architecture), {"a.weight": torch.ones(2, 256)}, tensors.get("format", "f32")
    )


def without_a_tensor(path, llama):
    writer, tensors = gguf_files.language_writer(tiny("llama", **SIZES), path, "llama")
    del tensors["blk.1.ffn_up.weight"]
    gguf_files.write(writer, tensors, "q4_0")


BAD_FILES = {
    "it is empty": lambda path, llama: path.write_bytes(b""),
    "is no GGUF file": lambda path, llama: path.write_text("version https://git-lfs.github.com/spec/v1"),
    "cut off or damaged .40 bytes": lambda path, llama: path.write_bytes(llama.read_bytes()[:40]),
    "cut off or damaged": lambda path, llama: path.write_bytes(llama.read_bytes()[:-1000]),
    "version 9": lambda path, llama: path.write_bytes(b"GGUF\x09" + llama.read_bytes()[5:]),
    "architecture flux.*from_single_file": lambda path, llama: another(path, "flux"),
    "stores a.weight as TQ2_0": lambda path, llama: another(path, "llama", format="tq2_0"),
    "lacks 1 of the model's weights, such as model.layers.1.mlp.up_proj": without_a_tensor,
    "There is no file": lambda path, llama: None,
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_gets_a_message_that_names_the_cause(tmp_path, llama, message):
    BAD_FILES[message](tmp_path / "bad.gguf", llama)
    with pytest.raises(AccelError, match=message):
        load_gguf(tmp_path, "bad.gguf")


@pytest.mark.parametrize("library", ["torchao", "bitsandbytes"])
def test_language_models_that_transformers_quantizes(tmp_path, library):
    from torchao.quantization import Int8WeightOnlyConfig

    def load():
        if library == "torchao":
            config = transformers.TorchAoConfig(Int8WeightOnlyConfig(), modules_to_not_convert=[])
        else:
            config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
        for layer in model.modules():
            layer.support_avx512bf16_for_cpu = False  # see denoisers.py
        return model

    tiny("llama", **SIZES).save_pretrained(tmp_path)
    model = enable_accel(load(), strict=True)
    assert error(logits(model), logits(load())) < 1e-4
    found = report(model)
    assert not found["fallbacks"] and found["compiled_share"] > 0.95 and found["fusions"]["packed_weight"] > 0
