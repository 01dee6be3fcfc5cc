"""A cache that is returned or passed in is transformers' own, as its own code would have left it."""

import copy
import mmap

import pytest
import torch
from transformers import StaticCache

from accelshim.adapters.compat.transformers import CACHE
from tests.generate.models import agree, assert_same, assert_same_cache, compiled, generate, pair, prompt, report


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("length", [2, 11])
def test_the_returned_cache(kind, length):
    model, twin = pair(kind)
    ours, theirs = (generate(m, prompt(length), cache_implementation="static", max_cache_len=20) for m in (model, twin))
    assert_same_cache(ours[CACHE], theirs[CACHE])


@pytest.mark.parametrize("settings", [{}, {"cache_implementation": "static", "max_cache_len": 128}])
def test_a_cache_that_is_large_enough_to_be_mapped(settings, monkeypatch):
    mapped, real = [], mmap.mmap
    monkeypatch.setattr(mmap, "mmap", lambda *args, **kwargs: mapped.append(args) or real(*args, **kwargs))
    model, twin = pair("llama", head_dim=256)
    inputs = prompt(70, 3)
    generate(model, inputs, **settings)
    with compiled(model):
        ours, theirs = (generate(m, inputs, **settings) for m in (model, twin))
    assert any(args[0] == -1 for args in mapped)
    assert_same(ours, theirs)
    assert_same_cache(copy.deepcopy(ours[CACHE]), theirs[CACHE])


def test_the_returned_cache_of_an_encoder_and_a_decoder():
    model, twin = pair("t5")
    ours, theirs = (generate(m, prompt(5), cache_implementation="static")[CACHE] for m in (model, twin))
    assert_same_cache(ours.self_attention_cache, theirs.self_attention_cache)
    assert_same_cache(ours.cross_attention_cache, theirs.cross_attention_cache)
    assert ours.is_updated == theirs.is_updated


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_conversation_continues_in_the_callers_cache(kind):
    model, twin = pair(kind)
    cache, ids = StaticCache(model.config, max_cache_len=64), prompt(3)["input_ids"]
    for turn, speaker in enumerate((model, model, twin, model)):
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        ours = generate(speaker, inputs, cache=cache, max_new_tokens=3)
        assert_same(ours, generate(twin, inputs, max_new_tokens=3))
        assert ours[CACHE] is cache
        ids = torch.cat([ours.sequences, prompt(4, seed=turn)["input_ids"]], 1)
    assert report(model)["eager_calls"] == 0


def test_a_prompt_past_the_cache_or_another_batch_is_refused():
    model, twin = pair("llama")
    cache = StaticCache(model.config, max_cache_len=12)
    with pytest.raises(IndexError, match="room for 12 tokens, and this call needs 13"):
        generate(model, prompt(13), cache=cache)
    assert cache.get_seq_length() == 0
    with pytest.raises(IndexError, match="room for 12 tokens"):
        generate(model, prompt(10), cache=cache)
    assert cache.get_seq_length() == 12
    cache.reset()
    with pytest.raises(ValueError, match="batch of 1"):
        generate(model, prompt(4, 4), cache=cache)
    assert_same(generate(model, prompt(4), past_key_values=cache), generate(twin, prompt(4)))
    assert report(model)["eager_calls"] == 0


@pytest.mark.parametrize("ids", [[[5, 97]], [[-1, 5]]])
def test_a_token_out_of_range(ids):
    model, twin = pair("llama")
    with pytest.raises(IndexError, match="ids 0 to 96"):
        generate(model, {"input_ids": torch.tensor(ids)}, cache_implementation="static")
    agree(model, twin, prompt(5))


def test_the_range_of_tokens_is_that_of_the_weight():
    model, twin = pair("llama")
    for each in (model, twin):
        table = each.get_input_embeddings()
        table.weight = torch.nn.Parameter(torch.cat([table.weight, table.weight[:3]]))  # num_embeddings stays
    agree(model, twin, {"input_ids": torch.tensor([[5, 99]])})


@pytest.mark.parametrize("length", [0, 19, 30])
def test_an_empty_prompt_and_one_past_the_positions_give_stocks_error(length):
    model, twin = pair("gpt2", max_position_embeddings=21)
    inputs = {"input_ids": torch.full((1, length), 5)}
    with pytest.raises((IndexError, RuntimeError, ValueError)) as stock:
        generate(twin, inputs, cache_implementation="static")
    with pytest.raises(stock.type):
        generate(model, inputs, cache_implementation="static")
    agree(model, twin, prompt(5))
