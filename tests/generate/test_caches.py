"""A cache that is returned or passed in is transformers' own, as its own code would have left it."""

import copy
import gc
import pickle

import pytest
import torch
from transformers import DynamicCache, StaticCache

from accelshim.adapters.compat.transformers import CACHE
from tests.generate.models import agree, assert_same, assert_same_cache, compiled, generate, pair, prompt, report


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("length", [2, 11])
def test_the_returned_cache(kind, length):
    model, twin = pair(kind)
    ours, theirs = (generate(m, prompt(length), cache_implementation="static", max_cache_len=20) for m in (model, twin))
    assert_same_cache(ours[CACHE], theirs[CACHE])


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


def test_a_static_cache_that_is_too_small_gives_stocks_error():
    model, twin = pair("llama")
    caches = [StaticCache(model.config, max_cache_len=12) for _ in range(2)]
    for length in (13, 10):
        for each, cache in zip((model, twin), caches, strict=True):
            with pytest.raises(IndexError):
                generate(each, prompt(length), cache=cache)
            cache.reset()
    with compiled(model):
        assert_same(generate(model, prompt(4), past_key_values=caches[0]), generate(twin, prompt(4)))


def step(model, cache, token=5):
    with torch.no_grad():
        return model(torch.tensor([[token]]), **{CACHE: cache}).logits


def filled(model, length=10):
    with torch.no_grad():
        return model(prompt(length)["input_ids"])[CACHE]


def test_a_token_is_written_behind_the_others():
    model, _ = pair("llama")
    step(model, cache := filled(model))
    step(model, cache)  # the trace of the first may have held on to its tensors
    address = cache.layers[1].keys.data_ptr()
    with compiled(model):
        for _ in range(20):
            step(model, cache)
    assert cache.layers[1].keys.data_ptr() == address and cache.get_seq_length() == 32


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[0, :, 1:], torch.Tensor.detach, torch.Tensor.numpy])
def test_what_is_kept_of_a_cache_is_never_written_to(keep):
    model, twin = pair("llama")
    caches = filled(model), filled(twin)
    for each, cache in zip((model, twin), caches, strict=True):
        step(each, cache)
        kept = keep(cache.layers[1].values)
        before = copy.deepcopy(kept.tolist())
        cache.crop(-2)
        step(each, cache, 7)
        cache.layers[1].values[:, :, 2] = 0
        assert kept.tolist() == before
    with compiled(model):
        torch.testing.assert_close(step(model, caches[0]), step(twin, caches[1]), atol=1e-4, rtol=0)


def test_two_shallow_copies_of_a_cache_go_their_own_ways():
    def fork(model):
        step(model, first := filled(model))
        second = DynamicCache(config=model.config)
        for ours, theirs in zip(second.layers, first.layers, strict=True):
            vars(ours).update(vars(theirs))
        return [step(model, cache, token) for cache, token in ((first, 3), (second, 9), (first, 4), (second, 8))]

    model, twin = pair("llama")
    with compiled(model):
        torch.testing.assert_close(fork(model), fork(twin), atol=1e-4, rtol=0)


def test_a_saved_cache_holds_its_tokens_alone():
    model, twin = pair("llama")
    caches = filled(model), filled(twin)
    with compiled(model):
        step(model, caches[0]), step(twin, caches[1])
        returned = generate(model, prompt(9))[CACHE].layers[0].keys
    assert abs(len(pickle.dumps(caches[0])) - len(pickle.dumps(caches[1]))) < 200
    assert_same_cache(pickle.loads(pickle.dumps(caches[0])), caches[1])
    assert returned.untyped_storage().nbytes() == returned.nbytes and returned.is_contiguous()


def test_no_cache_waits_for_the_garbage_collector():
    def live():
        return sum(type(x) is torch.Tensor and x.ndim == 4 and x.shape[2] >= 100 for x in gc.get_objects())

    model, _ = pair("llama")
    model.generate(**prompt(100), max_new_tokens=3)
    gc.collect()
    before = live()
    gc.disable()
    try:
        with compiled(model):
            for _ in range(3):
                model.generate(**prompt(100), max_new_tokens=3)
        assert live() == before
    finally:
        gc.enable()


def test_a_cache_that_was_made_in_inference_mode_goes_on_outside_it():
    model, twin = pair("llama")
    with torch.inference_mode():
        caches = filled(model), filled(twin)
        step(model, caches[0]), step(twin, caches[1])
    with compiled(model):
        torch.testing.assert_close(step(model, caches[0]), step(twin, caches[1]), atol=1e-4, rtol=0)


def test_copying_a_cache_leaves_the_original_as_it_is():
    def call(model):
        step(model, cache := filled(model))
        keys = cache.layers[0].keys
        copy.deepcopy(cache)
        keys.zero_()
        return step(model, cache)

    model, twin = pair("llama")
    with compiled(model):
        torch.testing.assert_close(call(model), call(twin), atol=1e-4, rtol=0)


def test_one_layer_in_two_places():
    def call(model):
        cache = filled(model)
        cache.layers[1] = cache.layers[0]
        return step(model, cache), cache.layers[0].keys

    model, twin = pair("llama")
    torch.testing.assert_close(call(model), call(twin), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::accelshim.AccelWarning")
def test_a_cache_that_cannot_be_compiled_for_does_not_slow_the_next():
    model, _ = pair("llama", {"strict": False})
    layer = (cache := filled(model)).layers[1]
    update = layer.update
    layer.update = lambda keys, values, *args, **kwargs: update(keys, values / 2, *args, **kwargs)
    step(model, cache)
    before = report(model)["eager_calls"]
    step(model, filled(model))
    assert report(model)["eager_calls"] == before > 0
