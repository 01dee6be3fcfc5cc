"""After any change to a language model, the next generate gives what its twin gives, compiled."""

import gc
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch
import transformers

from accelshim import AccelWarning, disable_accel, enable_accel
from tests.generate.models import agree, assert_same, compiled, generate, pair, prompt, report, tiny


def _steer_last_token(module, args, output):
    return torch.cat([output[:, :-1], output[:, -1:].flip(-1)], 1)


def _lora(model):
    torch.manual_seed(1)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False))


CHANGES = {
    "data": lambda m: m.model.layers[1].mlp.up_proj.weight.data.mul_(2),
    "assign": lambda m: m.load_state_dict(tiny("llama", seed=1).state_dict(), assign=True),
    "block": lambda m: m.model.layers.__setitem__(1, tiny("llama", seed=2).model.layers[1]),
    "attribute": lambda m: setattr(m.model.layers[1].self_attn, "scaling", 2.0),
    "config": lambda m: setattr(m.config, "num_hidden_layers", 1),
    "lora": _lora,
    "inner hook": lambda m: m.model.layers[0].mlp.register_forward_hook(_steer_last_token),
    "block hook": lambda m: m.model.layers[0].register_forward_hook(_steer_last_token),
    "root hook": lambda m: m.register_forward_hook(lambda m, args, out: out.__setitem__("logits", -out.logits)),
}
BUILD_NOTHING = ("data", "assign", "root hook")


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect(name):
    model, twin = pair("llama")
    before, counts = agree(model, twin, prompt(9)), report(model)
    CHANGES[name](model), CHANGES[name](twin)
    assert not torch.allclose(agree(model, twin, prompt(9)).logits[0], before.logits[0], atol=1e-2)
    if name in BUILD_NOTHING:
        assert [report(model)[count] for count in ("traces", "builds")] == [counts["traces"], counts["builds"]]


def test_a_peft_wrapper_and_its_switch():
    model, twin = pair("llama")
    wrapped = []
    for base in (model, twin):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
        wrapped.append(peft.get_peft_model(base, config).eval())
    adapted = generate(wrapped[0], prompt(9), cache_implementation="static")
    assert_same(adapted, generate(wrapped[1], prompt(9)))
    with wrapped[0].disable_adapter():
        assert_same(generate(wrapped[0], prompt(9), cache_implementation="static"), generate(tiny("llama"), prompt(9)))
    assert report(model)["compiled_calls"] > 12 and report(model)["eager_calls"] == 0


def test_a_change_between_two_tokens():
    def changing(model):
        def processor(ids, scores):
            if ids.shape[1] == 11:
                CHANGES["assign"](model)
            return scores

        return [processor]

    model, twin = pair("llama")
    ours = generate(model, prompt(9), cache_implementation="static", logits_processor=changing(model))
    assert_same(ours, generate(twin, prompt(9), logits_processor=changing(twin)))


@pytest.mark.parametrize("owner", ["model.layers.0", "model.layers.0.mlp"])
def test_a_forward_of_the_users_never_sees_padding(owner):
    model, twin = pair("llama")
    for module in (model.get_submodule(owner), twin.get_submodule(owner)):

        def steered(*args, inner=module.forward, **kwargs):
            hidden = inner(*args, **kwargs)
            return torch.cat([hidden[:, :-1], hidden[:, -1:] + 1], 1)

        module.forward = steered
    agree(model, twin, prompt(9))


def test_a_hook_that_records_sees_what_the_twins_sees():
    model, twin = pair("llama")
    seen = {model: [], twin: []}
    for m in seen:
        m.model.layers[1].register_forward_hook(lambda module, args, output, into=seen[m]: into.append(output))
    agree(model, twin, prompt(9))
    torch.testing.assert_close(seen[model], seen[twin], atol=1e-4, rtol=0)


def test_a_hook_that_records_inside_a_block_costs_that_part_alone():
    model, twin = pair("llama", {"strict": False})
    seen = []
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: seen.append(output.shape[1]))
    with pytest.warns(AccelWarning, match="changes Python state"):
        assert_same(generate(model, prompt(9), cache_implementation="static"), generate(twin, prompt(9)))
    assert seen == [9, 1, 1, 1, 1, 1]
    seen = report(model)
    assert seen["compiled_calls"] > 6  # the other block, and the parts of this one that have no hook
    assert any("its parts compile instead" in entry["reason"] for entry in seen["fallbacks"])


def test_threads_share_a_model_from_a_cold_start():
    model, twin = pair("llama", {"disable": ["warm_start"]})
    prompts = [prompt(length, seed=length) for length in (3, 20, 40, 130, 9, 70)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda inputs: generate(model, inputs, cache_implementation="static"), prompts))
    for ours, inputs in zip(results, prompts, strict=True):
        assert_same(ours, generate(twin, inputs))
    assert report(model)["eager_calls"] == 0


def test_a_new_process_with_other_weights_neither_traces_nor_builds():
    agree(*pair("llama"), prompt(9))
    script = """
import gc
import json
from tests.generate.models import agree, pair, prompt, report
model, twin = pair("llama", seed=3)
agree(model, twin, prompt(12))
print(json.dumps(report(model)))
"""
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    assert (seen["traces"], seen["builds"]) == (0, 0), seen["notes"]


def reversed_beams(original):
    return lambda self, order: original(self, order.flip(0))


PATCHES = {
    "a layer's reordering": (transformers.DynamicLayer, "reorder_cache", reversed_beams),
    "the cache's reordering": (transformers.Cache, "reorder_cache", reversed_beams),
    "a processor": (
        transformers.SuppressTokensLogitsProcessor,
        "__call__",
        lambda _: lambda self, ids, x: -x,
    ),
}


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_of_code_that_we_have_a_shortcut_for_takes_effect(name, order, monkeypatch):
    owner, method, replace = PATCHES[name]
    settings = {"num_beams": 3, "suppress_tokens": [4], "max_new_tokens": 5}
    unpatched = generate(twin := tiny("llama"), prompt(5), **settings)
    gc.collect()  # so that no earlier model keeps our wrappers on the classes
    model = enable_accel(tiny("llama"), strict=True, target="torch") if order == "after" else None
    with monkeypatch.context() as patch:
        patch.setattr(owner, method, replace(getattr(owner, method)))
        model = model or enable_accel(tiny("llama"), strict=True, target="torch")
        with compiled(model):
            ours = generate(model, prompt(5), **settings)
        assert_same(ours, generate(twin, prompt(5), **settings))
        if order == "before":
            disable_accel(model)
    assert not torch.allclose(torch.stack(ours.logits), torch.stack(unpatched.logits), atol=1e-2)
