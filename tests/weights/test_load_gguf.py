"""A model from `load_gguf` with packed weights, beside the dense model of the same values."""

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
from tests.weights import gguf_models

SIZES = {"hidden_size": 64, "intermediate_size": 256, "head_dim": 16, "num_key_value_heads": 2}


def write(folder, name="llama", format="q4_0", **changes):
    return gguf_models.write(gguf_models.make(name, **{"vocab_size": 97, **changes}), folder / "model.gguf", format)


def dense(path):
    """The same weights in float32, as the gguf package unpacks them."""
    return load_gguf(path.parent, gguf_models.unpack(path, path.with_name("floats.gguf")).name)


def logits(model):
    return torch.stack(generate(model, prompt(9), pad_token_id=0, eos_token_id=None).logits)


def size(model):
    return sum(weight.nbytes for weight in model.parameters())


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write(tmp_path_factory.mktemp("a folder"), intermediate_size=256)


@pytest.mark.parametrize(
    ("kind", "format", "settings"),
    [
        ("llama", "q6_k", {"hidden_size": 256, "head_dim": 64}),
        ("gpt 2", "q8_0", {}),
        ("gemma 3", "q5_0", {}),
        ("qwen 3 moe", "q4_1", {}),
        ("lfm 2", "q8_0", {}),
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
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    for half in (load_gguf(llama.parent, llama.name, dtype="bfloat16"), copy.deepcopy(model).to(torch.bfloat16)):
        assert half.dtype is half.lm_head.weight.dtype is torch.bfloat16
        assert error(logits(half)[0], logits(model)[0]) < 0.1


def test_a_file_of_floats_keeps_their_type(tmp_path):
    assert load_gguf(tmp_path, write(tmp_path, format="bf16").name).dtype is torch.bfloat16


def assert_compiles_as(model, twin):
    """For a pass without a cache."""
    assert error(gguf_models.logits(model), gguf_models.logits(twin)) < 1e-4
    found = report(model)
    assert not found["fallbacks"] and found["compiled_share"] > 0.95


@pytest.mark.parametrize("half", ["bf16", "f16"])
def test_half_tensors_of_a_quantized_file_keep_their_size(tmp_path, half):
    path = write(tmp_path, format=lambda name: "q8_0" if "ffn_" in name else half)
    model, twin = load_gguf(tmp_path, path.name), dense(path)
    assert size(model) <= path.stat().st_size and model.dtype is model.model.dtype is torch.float32
    assert error(gguf_models.logits(model), gguf_models.logits(twin)) < 1e-4
    assert_compiles_as(enable_accel(model, strict=True), twin)


def test_a_split_file(tmp_path, llama):
    original = gguf_models.make("llama", vocab_size=97, intermediate_size=256)
    gguf_models.write(original, tmp_path / "model.gguf", "q4_0", split_max_tensors=8, small_first_shard=True)
    first, *_, last = sorted(tmp_path.iterdir())
    expected = gguf_models.logits(load_gguf(llama.parent, llama.name))
    for part in (first, last):
        assert torch.equal(gguf_models.logits(load_gguf(tmp_path, part.name)), expected)
    last.unlink()
    with pytest.raises(AccelError, match=f"{last.name} must lie beside it"):
        load_gguf(tmp_path, first.name)
    with pytest.raises(AccelError, match="must keep their names"):
        load_gguf(tmp_path, first.rename(tmp_path / "renamed.gguf").name)


def test_settings_reach_the_config_and_from_pretrained(llama, tmp_path):
    model = load_gguf(llama.parent, llama.name, num_hidden_layers=1, attn_implementation="eager", device_map="cpu")
    assert len(model.model.layers) == 1 and model.config._attn_implementation == "eager"
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize(("format", "is_tied"), [("q4_0", True), ("q8_0", False), ("bf16", True)])
def test_tying_and_resizing_the_embeddings(tmp_path, format, is_tied):
    path = write(tmp_path, format=format, tie_word_embeddings=is_tied)
    model, twin = enable_accel(load_gguf(tmp_path, path.name, dtype=torch.float32), strict=True), dense(path)
    before = size(model)
    model.tie_weights()
    assert size(model) == before
    assert_compiles_as(model, twin)
    for each in (model, twin):
        torch.manual_seed(0)
        each.resize_token_embeddings(100)
    assert model.config.vocab_size == 100 and (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
    assert_compiles_as(model, twin)


WRITES = {
    "a slice": lambda weight: weight[:, :40].zero_(),
    "a slice of a transpose": lambda weight: weight.T[3].mul_(2),
    "an item of a view": lambda weight: weight.data.view(-1).__setitem__(0, 1.0),
    "a chunk": lambda weight: weight.chunk(2)[1].copy_(torch.ones(1)),
    "a row of a loop": lambda weight: [row.add_(1) for row in weight],
    "a cast that changes nothing": lambda weight: weight.float().contiguous().detach().__iadd__(1),
    "an output": lambda weight: torch.neg(weight[0], out=weight[1]),
    "a list": lambda weight: torch._foreach_zero_([weight]),
    "an initializer": lambda weight: torch.nn.init.normal_(weight[:2]),
    "a function in place": lambda weight: torch.nn.functional.relu(weight, inplace=True),
    "numpy": lambda weight: weight.detach().numpy().fill(0),
    "its storage": lambda weight: weight[0].untyped_storage().fill_(0),
    "dlpack": lambda weight: torch.from_dlpack(weight.detach()).zero_(),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_through_any_view_raises(llama, mode):
    layer = load_gguf(llama.parent, llama.name).model.layers[0].mlp.down_proj
    before = layer.weight.clone()
    for name, change in WRITES.items():
        with mode(), pytest.raises((AccelError, ValueError), match=r"cannot be written to|read-only"):
            change(layer.weight)
        assert torch.equal(layer.weight, before), name
    assert not layer.weight[:2].clone().zero_().any() and not (layer.weight * 2).zero_().any()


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
