"""A decode step is joined from one trace of each kind of block, and notices what a whole trace would."""

import dataclasses

import pytest
import torch
from transformers import DynamicCache, LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutputWithPast

from accelshim import enable_accel
from accelshim.adapters.compat.transformers import CACHE
from tests.generate.models import (
    assert_same,
    assert_same_cache,
    calls_per_token,
    compiled,
    generate,
    pair,
    prompt,
    report,
)

COLD = {"disable": ["warm_start"], "target": "torch"}


def same(model, twin, inputs=None):
    with compiled(model):
        assert_same(generate(model, inputs or prompt(5)), generate(twin, inputs or prompt(5)))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "bart"])
def test_a_deeper_model_takes_no_more_traces_and_a_token_is_one_call(kind):
    traces = []
    for depth in (2, 4):
        model, twin = pair(kind, COLD, **{"decoder_layers" if kind == "bart" else "num_hidden_layers": depth})
        same(model, twin)
        traces.append(report(model)["traces"])
        assert calls_per_token(model) == 1
    assert traces[0] == traces[1]


def test_changes_to_one_block_are_noticed():
    model, twin = pair("llama", COLD, num_hidden_layers=3)
    same(model, twin)
    for each in (model, twin):
        each.model.layers[2].self_attn.scaling = 3.0
    same(model, twin)
    for each in (model, twin):  # two blocks trade places, and keep their layers of the cache
        each.model.layers[0], each.model.layers[1] = each.model.layers[1], each.model.layers[0]
    same(model, twin)
    for each in (model, twin):
        first, second = (each.model.layers[i].self_attn for i in (0, 1))
        first.layer_idx, second.layer_idx = second.layer_idx, first.layer_idx
    same(model, twin)


def test_a_hook_that_is_added_to_a_block_between_tokens_runs():
    def loop(model):
        with torch.no_grad():
            output = model(**prompt(5))
            for token in range(6):
                if token == 4:
                    model.model.layers[1].register_forward_hook(lambda module, args, hidden: hidden * 2)
                output = model(torch.tensor([[token + 2]]), **{CACHE: output[CACHE]})
        return output.logits

    model, twin = pair("llama", COLD)
    torch.testing.assert_close(loop(model), loop(twin), atol=1e-4, rtol=0)


def test_inference_mode_uses_the_same_join():
    model, twin = pair("llama", COLD)
    same(model, twin)
    before = report(model)
    with torch.inference_mode():
        same(model, twin)
    assert report(model)["traces"] == before["traces"]


@pytest.mark.parametrize("kind", ["falcon", "t5"])
def test_blocks_that_return_more_than_a_hidden_state_are_joined(kind):
    model, twin = pair(kind)
    same(model, twin)
    assert calls_per_token(model) == 1


@pytest.mark.parametrize("in_place", [True, False])
def test_a_block_that_returns_its_argument_still_runs(in_place):
    model, twin = pair("llama", {"target": "torch"})

    class Block(type(model.model.layers[1])):
        def forward(self, hidden, **kwargs):
            new = super().forward(hidden, **kwargs)
            return hidden.add_(new) if in_place else hidden

    model.model.layers[1].__class__ = twin.model.layers[1].__class__ = Block
    with compiled(model):
        ours, theirs = generate(model, prompt(5)), generate(twin, prompt(5))
    assert_same(ours, theirs)
    assert_same_cache(ours[CACHE], theirs[CACHE])


def test_a_block_that_reads_another_blocks_layer_sees_its_latest_token():
    def peek(module, args, kwargs, output):
        return output[0] + kwargs[CACHE].layers[0].values[:, 0, -1:, :1], None

    model, twin = pair("llama", {"target": "torch"})
    for each in (model, twin):
        each.model.layers[1].self_attn.register_forward_hook(peek, with_kwargs=True)
    same(model, twin)
    assert any("block by block" in note["reason"] for note in report(model)["notes"])


@pytest.mark.filterwarnings("ignore::accelshim.AccelWarning")
def test_a_hook_that_holds_the_cache_itself_sees_its_latest_token():
    def run(model):
        cache = DynamicCache(config=model.config)

        def peek(module, args, output):
            return output + cache.layers[1].values[:, 0, -1:, :1]

        with torch.no_grad():
            model(**prompt(5), **{CACHE: cache})
            model.model.layers[1].mlp.register_forward_hook(peek)
            return model(torch.tensor([[3]]), **{CACHE: cache}).logits

    model, twin = pair("llama", {"target": "torch", "strict": False})
    torch.testing.assert_close(run(model), run(twin), atol=1e-4, rtol=0)


def test_a_draft_is_one_call_too():
    model, twin = pair("llama", {"target": "torch"})
    inputs, settings = {"input_ids": torch.tensor([[5, 6, 7, 8] * 3])}, {"prompt_lookup_num_tokens": 3}
    counts = []
    for tokens in (1, 12):
        before = report(model)
        assert_same(*(generate(each, inputs, max_new_tokens=tokens, **settings) for each in (model, twin)))
        counts.append([report(model)[name] - before[name] for name in ("compiled_calls", "model_calls")])
    (of_prompt, _), (of_all, calls) = counts
    assert of_all - of_prompt == calls - 1 > 0


@dataclasses.dataclass
class LabelledOutput(CausalLMOutputWithPast):
    def __post_init__(self):
        super().__post_init__()
        self.label = "mine"


class Labelling(LlamaForCausalLM):
    def forward(self, input_ids, **kwargs):
        output = super().forward(input_ids, **kwargs)
        return LabelledOutput(logits=output.logits, **{CACHE: output[CACHE]})


@torch.no_grad()
def test_an_output_class_of_the_users_own_is_constructed():
    model = enable_accel(Labelling(pair("llama")[1].config).eval(), strict=True, **COLD)
    cache = model(**prompt(5), use_cache=True)[CACHE]
    with compiled(model):
        assert model(torch.tensor([[2]]), **{CACHE: cache}).label == "mine"
