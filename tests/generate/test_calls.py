"""Every way of calling a language model is compiled, and gives the twin's result and the twin's cache."""

import copy

import peft
import pytest
import tokenizers
import torch
import transformers
from transformers import DynamicCache, StaticCache

from accelshim import enable_accel
from accelshim.adapters.compat.transformers import CACHE
from tests.generate.models import (
    assert_same,
    assert_same_cache,
    compiled,
    generate,
    pair,
    prompt,
    report,
    tiny,
)

REPEATING = {"input_ids": torch.tensor([[5, 6, 7, 8, 5, 6, 7, 9, 5, 6]])}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {}),
        ("llama", {"num_beams": 3, "max_new_tokens": 12}),
        ("llama", {"num_beams": 3, "cache_implementation": "static"}),
        ("gemma2", {"max_new_tokens": 12}),
        ("gemma2", {"num_beams": 3}),
        ("t5", {"num_beams": 3, "max_new_tokens": 12}),
    ],
)
@pytest.mark.parametrize("lengths", [(9,), (9, 4)])
def test_searches(kind, settings, lengths):
    model, twin = pair(kind)
    with compiled(model):
        ours = generate(model, prompt(*lengths), **settings)
    assert_same(ours, theirs := generate(twin, prompt(*lengths), **settings))
    assert_same_cache(ours[CACHE], theirs[CACHE])


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("helper", ["lookup", "assistant"])
def test_assisted_decoding(kind, helper):
    model, twin = pair(kind)
    assistants = pair(kind, seed=1) if helper == "assistant" else (None, None)
    settings = {"prompt_lookup_num_tokens": 3} if helper == "lookup" else {}
    with compiled(model):
        ours = generate(model, REPEATING, assistant_model=assistants[0], max_new_tokens=12, **settings)
    assert_same(ours, theirs := generate(twin, REPEATING, assistant_model=assistants[1], max_new_tokens=12, **settings))
    assert_same_cache(ours[CACHE], theirs[CACHE])
    if helper == "assistant":
        seen = report(assistants[0])
        assert seen["compiled_calls"] > 0 == seen["eager_calls"], seen["notes"]


def test_stop_strings():
    model, twin = pair("llama")
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(32 + i): i for i in range(97)}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    stop = {"stop_strings": [chr(32 + generate(twin, prompt(9)).sequences[0, 11])]}
    stop["tokenizer"] = transformers.PreTrainedTokenizerFast(tokenizer_object=letters)
    with compiled(model):
        ours = generate(model, prompt(9), **stop, cache_implementation="static")
    assert_same(ours, generate(twin, prompt(9), **stop))
    assert ours.sequences.shape[1] <= 12


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_chat_on_one_cache_that_is_copied_between_turns(kind):
    model, twin = pair(kind)
    caches, ids, kept = (
        (DynamicCache(config=model.config), DynamicCache(config=model.config)),
        prompt(5)["input_ids"],
        [],
    )
    for turn in range(3):
        with compiled(model):
            ours = generate(model, {"input_ids": ids}, cache=caches[0])
        assert_same(ours, generate(twin, {"input_ids": ids}, cache=caches[1]))
        assert ours[CACHE] is caches[0]
        kept.append((copy.copy(caches[0].layers[1]), copy.deepcopy(caches[1].layers[1])))
        ids = torch.cat([ours.sequences, prompt(7, seed=turn)["input_ids"]], 1)
    assert_same_cache(*caches)
    for mine, reference in kept:
        torch.testing.assert_close(mine.keys, reference.keys, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "make", [lambda config: None, lambda config: DynamicCache(), lambda config: StaticCache(config, 40)]
)
def test_a_loop_of_the_users(kind, make):
    model, twin = pair(kind)
    caches, ids = [make(model.config), make(model.config)], prompt(6)["input_ids"]
    for step in range(6):
        with torch.no_grad():
            with compiled(model):
                ours = model(ids, past_key_values=caches[0])
            theirs = twin(ids, **{CACHE: caches[1]})
        assert type(ours) is type(theirs) and ours.keys() == theirs.keys()
        torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=0)
        assert_same_cache(*(caches := [ours[CACHE], theirs[CACHE]]))
        ids = theirs.logits[:, -3 if step == 2 else -1 :].argmax(-1)


def test_cropping_editing_and_reordering_overwrite_nothing_that_was_kept():
    model, twin = pair("llama")
    edits = [
        lambda cache: cache.crop(-3),
        lambda cache: cache.layers[0].values.mul_(2),
        lambda cache: cache.reorder_cache(torch.tensor([1, 0])),
        lambda cache: setattr(cache.layers[1], "keys", cache.layers[1].keys.flip(0)),
        lambda cache: cache.reset(),
    ]
    with torch.no_grad(), compiled(model):
        caches = [each(prompt(8, 8)["input_ids"])[CACHE] for each in (model, twin)]
        for step, edit in enumerate(edits):
            kept = caches[0].layers[0].keys
            edit(caches[0]), edit(caches[1])
            before, ids = kept.clone(), torch.tensor([[step + 3], [step + 9]])
            ours, theirs = model(ids, **{CACHE: caches[0]}), twin(ids, **{CACHE: caches[1]})
            torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=0)
            assert torch.equal(kept, before)


def test_a_processor_can_read_and_change_the_cache():
    model, twin = pair("llama")
    seen = {model: [], twin: []}

    def run(each):
        cache = DynamicCache(config=each.config)

        def processor(ids, scores):
            seen[each].append((cache.get_seq_length(), cache.layers[1].keys.clone()))
            cache.layers[0].values = cache.layers[0].values * 1.5
            return scores

        return generate(each, prompt(9), cache=cache, logits_processor=[processor])

    with compiled(model):
        assert_same(run(model), run(twin))
    torch.testing.assert_close(seen[model], seen[twin], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_loss(kind):
    model, twin = pair(kind)
    inputs = {**prompt(9), "labels": prompt(9, seed=1)["input_ids"]}
    with torch.no_grad(), compiled(model):
        ours, theirs = model(**inputs), twin(**inputs)
        assert len(model(**inputs, return_dict=False)) == len(theirs)
    assert type(ours) is type(theirs) and ours.keys() == theirs.keys()
    torch.testing.assert_close((ours.loss, ours.logits), (theirs.loss, theirs.logits), atol=1e-4, rtol=1e-4)
    assert_same_cache(ours[CACHE], theirs[CACHE])


def test_training_is_stocks():
    model, twin = pair("llama")
    for each in (model, twin):
        each(**prompt(9), labels=prompt(9)["input_ids"]).loss.backward()
    assert torch.equal(model.lm_head.weight.grad, twin.lm_head.weight.grad)


@pytest.mark.parametrize("least", [{"min_new_tokens": 3}, {"min_length": 12}])
def test_forbidden_tokens_get_stocks_scores(least):
    settings = {"suppress_tokens": [3, 4, 10**6], "begin_suppress_tokens": [5], "eos_token_id": [6, 7], **least}
    model, twin = pair("llama")
    with compiled(model):
        ours, theirs = (generate(each, prompt(9), output_scores=True, **settings) for each in (model, twin))
    torch.testing.assert_close(ours.scores, theirs.scores, atol=1e-4, rtol=0)
    assert [int(scores.isinf().sum()) for scores in ours.scores[:4]] == [5, 4, 4, 2]


def test_prompt_tuning():
    wrapped = []
    for base in (bases := pair("llama")):
        torch.manual_seed(1)
        config = peft.PromptTuningConfig(num_virtual_tokens=8, task_type="CAUSAL_LM")
        wrapped.append(peft.get_peft_model(base, config).eval())
    with compiled(bases[0]):
        ours = generate(wrapped[0], prompt(9), max_new_tokens=118)
    assert_same(ours, generate(wrapped[1], prompt(9), max_new_tokens=118))


def test_a_peft_models_own_forward():
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    twin = peft.get_peft_model(tiny("llama"), config).eval()
    wrapped = copy.deepcopy(twin)
    model = enable_accel(wrapped.get_base_model(), strict=True)
    with torch.no_grad(), compiled(model):
        torch.testing.assert_close(wrapped(**prompt(9)).logits, twin(**prompt(9)).logits, atol=1e-4, rtol=0)


def test_a_model_that_hands_over_to_an_inner_one():
    small = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = {**small, "vocab_size": 97, "bos_token_id": 1, "sep_token_id": 2, "encoder_hidden_size": 32}
    config = transformers.BlipConfig(text_config=text, vision_config={**small, "image_size": 8, "patch_size": 4})
    torch.manual_seed(0)
    twin, inputs = transformers.BlipForConditionalGeneration(config).eval(), {"pixel_values": torch.randn(1, 3, 8, 8)}
    model = enable_accel(copy.deepcopy(twin), strict=True)
    with compiled(model):
        assert_same(generate(model, inputs), generate(twin, inputs))
