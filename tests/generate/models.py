"""Tiny language models with random weights, and comparing an accelerated one with its eager twin."""

import contextlib
import copy

import tokenizers
import torch
import transformers

from accelshim import accel_report, enable_accel
from accelshim.adapters.compat.transformers import CACHE
from tests.other_target import OTHER_TARGET

VOCABULARY = 97
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
_WINDOW = {**_GROUPED, "sliding_window": 8}
_SEQ2SEQ = {"decoder_start_token_id": 1, "forced_eos_token_id": None}
_SETTINGS = {
    "llama": _GROUPED,
    "qwen3": _GROUPED,
    "phi3": {"num_key_value_heads": 2},
    "mistral": _WINDOW,
    "gemma2": _WINDOW,
    "mixtral": {**_GROUPED, "num_local_experts": 4},
    "t5": {**_SEQ2SEQ, "d_kv": 8, "d_ff": 48, "num_decoder_layers": 2},
    "bart": {
        **_SEQ2SEQ,
        **{"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48},
        "init_std": 0.2,
    },
}


def tiny(kind, seed=0, **settings):
    config = transformers.AutoConfig.for_model(kind, **{**_COMMON, **_SETTINGS.get(kind, {}), **settings})
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[], device_type="cpu"):
        torch.manual_seed(seed)
        return auto.from_config(config).eval()


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{{ messages[0]['content'] }}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", chat_template=template)


def pair(kind, options=None, **settings):
    """An accelerated model, strict unless `options` say otherwise, and its twin."""
    twin = tiny(kind, **settings)
    return enable_accel(copy.deepcopy(twin), **{"strict": True, **(options or {}), **OTHER_TARGET}), twin


def prompt(*lengths, seed=0):
    """A batch with one row for each length, padded on the left."""
    ids = torch.randint(2, VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return {"input_ids": ids * mask, "attention_mask": mask.long()}


def generate(model, inputs, **settings):
    torch.manual_seed(0)
    settings = {CACHE if name == "cache" else name: value for name, value in settings.items()}
    return model.generate(
        **inputs, **{"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True, **settings}
    )


def assert_same(ours, theirs):
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    for mine, reference in zip(ours.logits, theirs.logits, strict=True):
        assert (mine.cpu() - reference).norm() / reference.norm() < 1e-4


def assert_same_cache(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, transformers.EncoderDecoderCache):
        assert ours.is_updated == theirs.is_updated
        assert_same_cache(ours.cross_attention_cache, theirs.cross_attention_cache)
        ours, theirs = ours.self_attention_cache, theirs.self_attention_cache
    for mine, reference in zip(ours.layers, theirs.layers, strict=True):
        assert type(mine) is type(reference) and vars(mine).keys() == vars(reference).keys()
        assert int(mine.get_seq_length()) == int(reference.get_seq_length())
        torch.testing.assert_close((mine.keys, mine.values), (reference.keys, reference.values), atol=1e-4, rtol=0)


@contextlib.contextmanager
def compiled(model):
    """Asserts that the calls in this block ran compiled, and that no part of them ran eager."""
    before = report(model)
    yield
    after = report(model)
    assert after["eager_calls"] == before["eager_calls"] and not after["fallbacks"], after["notes"] + after["fallbacks"]
    assert after["compiled_calls"] > before["compiled_calls"]


def agree(model, twin, inputs, **settings):
    """Asserts that every step ran compiled, and gave the logits of the twin with a dynamic cache."""
    before = report(model)
    ours = generate(model, inputs, cache_implementation="static", **settings)
    after = report(model)
    assert after["eager_calls"] == before["eager_calls"], after["notes"] + after["fallbacks"]
    assert after["compiled_calls"] - before["compiled_calls"] >= len(ours.logits)
    assert_same(ours, generate(twin, inputs, **settings))
    return ours


def report(model):
    return accel_report(model).to_dict()


def calls_per_token(model, inputs=None):
    """How many compiled calls one more token takes."""
    counts = [report(model)["compiled_calls"]]
    for tokens in (3, 4):
        generate(model, inputs or prompt(5), max_new_tokens=tokens)
        counts.append(report(model)["compiled_calls"])
    return (counts[2] - counts[1]) - (counts[1] - counts[0])
