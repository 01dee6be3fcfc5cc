"""Lengths, batches and windows: one trace and one binary serve them all."""

import functools

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from accelshim import AccelWarning, warmup
from accelshim.adapters.compat.transformers import CACHE
from tests.generate.models import agree, assert_same, assert_same_cache, compiled, generate, pair, prompt, report


def work(model):
    return [report(model)[name] for name in ("traces", "builds", "cache_hits")]


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize("settings", [{}, {"cache_implementation": "static"}])
def test_a_new_size_needs_no_trace_and_no_build(kind, settings):
    model, twin = pair(kind)
    generate(model, prompt(9, 4), **settings)
    before = work(model)
    for lengths in ((3, 2), (32, 31, 8), (4, 3, 2, 4), (97, 5), (300, 1)):
        with compiled(model):
            ours = generate(model, prompt(*lengths), max_new_tokens=len(lengths) + 2, **settings)
        assert_same(ours, generate(twin, prompt(*lengths), max_new_tokens=len(lengths) + 2))
    assert work(model) == before, report(model)["notes"]


def test_a_long_answer_outgrows_its_buffers_with_no_trace():
    model, twin = pair("llama")
    generate(model, prompt(9))
    before = work(model)
    with compiled(model):
        ours, theirs = (generate(each, prompt(9), max_new_tokens=200, do_sample=True) for each in (model, twin))
    assert_same(ours, theirs), assert_same_cache(ours[CACHE], theirs[CACHE])
    assert work(model) == before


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


@pytest.mark.parametrize("settings", [{}, {"cache_implementation": "static"}])
def test_a_window_fills_and_slides(settings):
    model, twin = pair("mistral")
    for length, count in ((3, 90), (40, 5)):
        with compiled(model):
            ours = generate(model, prompt(length), max_new_tokens=count, do_sample=True, **settings)
        theirs = generate(twin, prompt(length), max_new_tokens=count, do_sample=True, **settings)
        assert_same(ours, theirs), assert_same_cache(ours[CACHE], theirs[CACHE])
    assert report(model)["traces"] < 20


def test_a_prompt_in_chunks():
    model, twin = pair("llama")
    for length in (24, 5, 31):
        agree(model, twin, prompt(length), prefill_chunk_size=12)


def test_the_last_position():
    model, twin = pair("gpt2", max_position_embeddings=21)
    agree(model, twin, prompt(18), max_new_tokens=4)


def test_after_a_warmup_with_sizes_another_kind_of_call_runs_eager():
    model, twin = pair("llama", {"strict": False, "disable": ["warm_start"]})
    warmup(model, prompt_length=30, max_new_tokens=6, forbid_compile=True)
    before = work(model)
    agree(model, twin, prompt(25))
    with compiled(model):
        generate(model, prompt(90))
    with pytest.warns(AccelWarning, match="not warmed up"):
        assert_same(generate(model, prompt(9, 8, 7)), generate(twin, prompt(9, 8, 7)))
    assert work(model) == before


@functools.cache
def warmed_up(kind):
    model, twin = pair(kind)
    return warmup(model, forbid_compile=True), twin


ROWS = st.lists(st.integers(1, 70), min_size=1, max_size=4)
REQUESTS = st.lists(st.tuples(st.sampled_from(["forward", "labels", "generate", "chat"]), ROWS), min_size=1, max_size=4)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@hypothesis.given(REQUESTS)
def test_after_a_warmup_any_calls_in_a_row_are_right_and_compile_nothing(kind, requests):
    model, twin = warmed_up(kind)
    before = work(model)
    for way, lengths in requests:
        text = prompt(*lengths)
        with compiled(model), torch.no_grad():
            if way in ("forward", "labels"):
                labels = {"labels": text["input_ids"]} if way == "labels" else {}
                ours, theirs = (dict(each(**text, **labels)) for each in (model, twin))
                assert_same_cache(ours.pop(CACHE), theirs.pop(CACHE))
                torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4, equal_nan=True)
                continue
            ours, theirs = (generate(each, text, max_new_tokens=3) for each in (model, twin))
            if way == "chat":
                ids = torch.cat([ours.sequences, prompt(*lengths, seed=1)["input_ids"][:, -len(lengths) :]], 1)
                mask = torch.nn.functional.pad(text["attention_mask"], (0, ids.shape[1] - max(lengths)), value=1)
                text = {"input_ids": ids, "attention_mask": mask}
                ours, theirs = generate(model, text, cache=ours[CACHE]), generate(twin, text, cache=theirs[CACHE])
        assert_same(ours, theirs), assert_same_cache(ours[CACHE], theirs[CACHE])
    assert work(model) == before


@pytest.mark.parametrize(
    ("kind", "settings", "traces"),
    [("llama", {}, 1), ("lfm2", {"layer_types": ["conv"] * 3 + ["full_attention"], "num_key_value_heads": 2}, 2)],
)
def test_equal_blocks_share_the_prompts_trace(kind, settings, traces):
    model, _ = pair(kind, {"disable": ["warm_start"], "target": "torch"}, num_hidden_layers=4, **settings)
    generate(model, prompt(5), max_new_tokens=1)
    others = 3  # the embedding, the last norm and the head
    assert (report(model)["traces"], report(model)["compiled_calls"]) == (traces + others, 4 + others)
