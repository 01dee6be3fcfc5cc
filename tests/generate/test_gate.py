"""What stays eager gives stock's result and a reason; what is compiled is still transformers' own generate."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import transformers
from transformers import CompileConfig, GenerationMixin

from accelshim import accel_report, disable_accel, enable_accel
from tests.generate.models import (
    VOCABULARY,
    agree,
    assert_same,
    calls_per_token,
    compiled,
    generate,
    pair,
    prompt,
    report,
    tiny,
    tokenizer,
)
from tests.releases import needs

STATIC = {"cache_implementation": "static"}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        pytest.param(
            {"cache_implementation": "quantized", "cache_config": {"backend": "fp8"}},
            "the cache is quantized",
            marks=needs("transformers", "5.27", "there is no fp8 cache"),
        ),
        ({**STATIC, "disable_compile": True}, "disable_compile"),
        ({**STATIC, "output_attentions": True}, "output_attentions"),
    ],
)
def test_what_stays_eager(settings, reason):
    model, twin = pair("llama")
    ours, theirs = (generate(m, prompt(9), **settings) for m in (model, twin))
    assert torch.equal(ours.sequences, theirs.sequences)
    assert torch.equal(torch.stack(ours.logits), torch.stack(theirs.logits))
    seen = report(model)
    assert (seen["compiled_calls"], seen["traces"], seen["fallbacks"]) == (0, 0, [])
    assert reason in seen["notes"][0]["reason"]


def test_hidden_states_compile_and_the_hooks_that_they_leave_behind_change_nothing():
    model, twin = pair("llama")
    with compiled(model):
        ours, theirs = (generate(each, prompt(5), output_hidden_states=True) for each in (model, twin))
    torch.testing.assert_close(ours.hidden_states, theirs.hidden_states, atol=1e-4, rtol=0)
    assert calls_per_token(model) == 1
    agree(model, twin, prompt(5))


def test_generate_without_a_cache_is_compiled():
    model, twin = pair("llama")
    with compiled(model):
        assert_same(*(generate(each, prompt(5), use_cache=False) for each in (model, twin)))


def test_a_model_with_its_own_kind_of_cache_stays_eager():
    model, twin = pair("rwkv")
    assert_same(*(generate(each, prompt(5)) for each in (model, twin)))
    assert any("its own kind of cache" in note["reason"] for note in report(model)["notes"])


def test_the_environment_turns_it_off(monkeypatch):
    monkeypatch.setenv("ACCELSHIM_DISABLE_COMPILE", "1")
    model, twin = pair("llama")
    assert_same(generate(model, prompt(5), **STATIC), generate(twin, prompt(5)))
    assert report(model)["compiled_calls"] == 0
    assert report(model)["skipped_adapters"]["compile"] == "compiling is off"


def test_a_bare_compile_config_is_ours_and_a_backend_is_the_users():
    model, twin = pair("llama")
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    config = CompileConfig(backend=backend, mode=None)
    own = generate(model, prompt(5), **STATIC, compile_config=config)
    assert vars(config) == vars(CompileConfig(backend=backend, mode=None))
    assert_same(own, generate(twin, prompt(5)))
    assert len(graphs) == 1 and report(model)["compiled_calls"] == 0
    assert "your CompileConfig" in report(model)["notes"][0]["reason"]
    agree(model, twin, prompt(5), compile_config=CompileConfig())
    assert len(graphs) == 1


def test_processors_criteria_streamers_and_return_types():
    model, twin = pair("llama")

    class Streamer(list):
        put = list.append

        def end(self):
            self.append(torch.tensor([-1]))

    streams = Streamer(), Streamer()
    settings = {
        "repetition_penalty": 1.5,
        "logits_processor": [lambda ids, scores: scores + ids.shape[1] * (torch.arange(VOCABULARY) % 3 == 0)],
        "stopping_criteria": [lambda ids, scores: torch.tensor([ids.shape[1] == 13])],
        "output_scores": True,
        "max_new_tokens": 20,
    }
    ours = generate(model, prompt(9), **STATIC, streamer=streams[0], **settings)
    theirs = generate(twin, prompt(9), streamer=streams[1], **settings)
    assert type(ours) is type(theirs) and ours.keys() == theirs.keys() and ours.sequences.shape == (1, 13)
    torch.testing.assert_close(ours.scores, theirs.scores, atol=1e-4, rtol=0)
    assert [item.tolist() for item in streams[0]] == [item.tolist() for item in streams[1]]
    assert report(model)["eager_calls"] == 0

    ids = prompt(9)["input_ids"]
    stop = {"max_new_tokens": 9, "eos_token_id": int(twin.generate(ids, max_new_tokens=3)[0, -1])}
    assert torch.equal(model.generate(ids, **STATIC, **stop), twin.generate(ids, **stop))


def test_other_ways_to_call():
    model, twin = pair("llama")
    with torch.no_grad():
        embeds = twin.get_input_embeddings()(prompt(9)["input_ids"])
    agree(model, twin, {"inputs_embeds": embeds})
    agree(model, twin, {})
    with torch.inference_mode():
        agree(model, twin, prompt(9))
    guided = {"guidance_scale": 2.0}  # its processor calls the model with a cache of its own
    assert_same(generate(model, prompt(9), **STATIC, **guided), generate(twin, prompt(9), **guided))
    model.generation_config.cache_implementation = "static"
    before = report(model)["compiled_calls"]
    assert_same(generate(model, prompt(9)), generate(twin, prompt(9)))
    assert report(model)["compiled_calls"] > before


def test_a_transformers_pipeline():
    pipe = transformers.pipeline("text-generation", tiny("llama"), tokenizer=tokenizer(), device="cpu")
    settings = {"max_new_tokens": 6, "do_sample": False}
    expected = pipe("w5 w9 w30", **settings)
    assert enable_accel(pipe, strict=True)("w5 w9 w30", **STATIC, **settings) == expected
    assert accel_report(pipe).to_dict()["compiled_calls"] >= 6


def test_it_is_still_their_object():
    gc.collect()
    stock = dict(vars(GenerationMixin))
    model, twin = pair("llama")
    agree(model, twin, prompt(5))
    assert inspect.signature(model.generate) == inspect.signature(twin.generate)
    calls = report(model)["compiled_calls"]
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), disable_accel(model)):
        ours, theirs = (generate(m, prompt(5), **STATIC) for m in (other, twin))
        assert torch.equal(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert report(model)["compiled_calls"] == calls
    assert dict(vars(GenerationMixin)) == stock
    assert all(vars(module).get("_compiled_call_impl") is None for module in model.modules())


def test_deleting_the_model_frees_its_weights():
    model, twin = pair("llama", {"disable": ["warm_start"]})
    agree(model, twin, prompt(5))
    weights = [weakref.ref(weight) for weight in model.parameters()]
    del model
    gc.collect()
    assert not any(weight() is not None for weight in weights)
