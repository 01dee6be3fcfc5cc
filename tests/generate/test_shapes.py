"""Lengths, batches and windows: few traces, and no padding in anything that is returned."""

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from accelshim import AccelWarning, warmup
from accelshim.adapters.compat.transformers import CACHE
from accelshim.adapters.generate import sizes
from tests.generate.models import agree, assert_same, generate, pair, prompt, report


@pytest.mark.parametrize(("kind", "kinds_of_block"), [("llama", 1), ("gemma2", 2)])
def test_forty_prompt_lengths_take_few_traces(kind, kinds_of_block):
    model, twin = pair(kind, {"disable": ["warm_start"]})
    for length in range(1, 41):
        assert agree(model, twin, prompt(length), max_new_tokens=3).sequences.shape == (1, length + 3)
    assert report(model)["traces"] <= 2 * kinds_of_block + 1  # for a prompt and for a token, and the glue


def test_nothing_carries_over_from_one_call_to_the_next():
    model, twin = pair("llama")
    first = agree(model, twin, prompt(9), max_new_tokens=4)
    kept = [layer.keys.clone() for layer in first[CACHE].layers]
    for count in (40, 4):
        agree(model, twin, prompt(9, seed=count), max_new_tokens=count)
    for lengths in ((3, 9), (5,), (20, 2, 11)):
        agree(model, twin, prompt(*lengths))

    def fails(ids, scores):
        if ids.shape[1] > 11:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        generate(model, prompt(9), cache_implementation="static", logits_processor=[fails])
    agree(model, twin, prompt(7))
    assert all(map(torch.equal, kept, (layer.keys for layer in first[CACHE].layers)))


@pytest.mark.parametrize("kind", ["mistral", "gemma2"])
def test_a_window_fills_without_a_new_trace(kind):
    model, twin = pair(kind)
    agree(model, twin, prompt(3), max_new_tokens=2)
    before = report(model)["traces"]
    for length in (7, 8, 9, 20):
        agree(model, twin, prompt(length), max_new_tokens=12, do_sample=True)
    assert report(model)["traces"] == before


@pytest.mark.parametrize("kind", ["mistral", "gemma2"])
def test_a_ring_wraps_around(kind):
    model, twin = pair(kind, max_position_embeddings=1024)
    for lengths in ((530, 300), (265, 3)):  # within the prompt, and while decoding
        ours = agree(model, twin, prompt(*lengths), max_new_tokens=12, do_sample=True)
    assert ours[CACHE].layers[0].keys.shape[2] == 8


def test_the_callers_chunk_length_is_the_only_one():
    model, twin = pair("llama")
    agree(model, twin, prompt(24), prefill_chunk_size=12)
    before = report(model)
    for length in (5, 13, 31):
        agree(model, twin, prompt(length), prefill_chunk_size=12)
    assert [report(model)[name] for name in ("builds", "cache_hits")] == [before["builds"], before["cache_hits"]]


def test_the_encoder_takes_any_length():
    model, twin = pair("t5")
    for length in range(1, 41, 3):
        ours = agree(model, twin, prompt(length))
        assert ours[CACHE].cross_attention_cache.layers[0].keys.shape[2] == length
    assert report(model)["traces"] <= 6
    before = report(model)["traces"]
    for length in (206, 389):
        agree(model, twin, prompt(length))
    assert report(model)["traces"] == before
    agree(model, twin, {**prompt(9), "decoder_input_ids": torch.tensor([[1, 5, 6]])})


def test_padding_stops_at_the_last_position():
    model, twin = pair("gpt2", max_position_embeddings=21)
    agree(model, twin, prompt(18), max_new_tokens=4)


def test_after_a_warmup_a_new_shape_runs_eager():
    model, twin = pair("llama", {"strict": False})
    warmup(model, prompt_length=30, max_new_tokens=6, forbid_compile=True)
    agree(model, twin, prompt(25))
    before = report(model)
    with pytest.warns(AccelWarning, match="not warmed up"):
        ours = generate(model, prompt(90, 80, 70, 60, 50), cache_implementation="static")
    assert_same(ours, generate(twin, prompt(90, 80, 70, 60, 50)))
    assert [report(model)[name] for name in ("traces", "builds")] == [before["traces"], before["builds"]]


@hypothesis.given(st.integers(1, 5000), st.sampled_from(["cpu", "meta"]))
def test_chunks_cover_the_prompt_and_fit_the_cache(tokens, device):
    chunks = sizes.chunk_lengths(tokens, torch.device(device), None)
    assert sum(chunks[:-1]) < tokens <= sum(chunks) <= sizes.cache_length(sum(chunks))
    assert tokens <= sizes.bucket(tokens) < max(1.5 * tokens, tokens + 16)


@pytest.mark.parametrize(
    ("kind", "settings", "traces"),
    [("llama", {}, 1), ("lfm2", {"layer_types": ["conv"] * 3 + ["full_attention"], "num_key_value_heads": 2}, 2)],
)
def test_equal_blocks_share_the_prompts_trace(kind, settings, traces):
    model, _ = pair(kind, {"disable": ["warm_start"]}, num_hidden_layers=4, **settings)
    generate(model, prompt(5), max_new_tokens=1)
    assert (report(model)["traces"], report(model)["compiled_calls"]) == (traces, 4)
