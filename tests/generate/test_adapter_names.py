"""PEFT's `adapter_names` is data: every mix of the loaded adapters runs on the same traces."""

import copy

import peft
import pytest
import torch
import transformers

from accelshim import _torch_private, enable_accel
from accelshim.adapters.compat import peft as compat
from tests.core.twins import error
from tests.generate import models
from tests.other_target import OTHER_TARGET

BASE = "__base__"
MIXES = [["b", "e", BASE], ["c", "c"], [BASE, BASE], ["e", "c", BASE, "b", "e", "d", "c"], ["d", "e", "b", "b"]]


def adapted(model, task="CAUSAL_LM", **adapters):
    """The enabled model and its twin, with an adapter for each keyword, whose value is its settings."""
    torch.manual_seed(1)
    for name, settings in adapters.items():
        config = peft.LoraConfig(**{"init_lora_weights": False, "r": 4, "task_type": task, **settings})
        if isinstance(model, peft.PeftModel):
            model.add_adapter(name, config)
        else:
            model = peft.get_peft_model(model, config, name)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "modules_to_save" in name:
                weight.add_(torch.randn_like(weight), alpha=0.1)
    return enable_accel(copy.deepcopy(model.eval()), **{"strict": True, **OTHER_TARGET}), model


@pytest.fixture(scope="module")
def pair():
    """Two adapters that are alike, one of another rank and scale, and one on another layer."""
    on = {"target_modules": ["v_proj"], "lora_dropout": 0.1}
    others = {"c": {**on, "r": 3, "lora_alpha": 5}, "d": {"target_modules": ["down_proj"]}}
    return adapted(models.tiny("llama"), e=on, b={**on, "lora_alpha": 3}, **others)


def work(model):
    return sum(models.report(model)[name] for name in ("traces", "builds"))


def text(names):
    return {**models.prompt(*[5] * len(names)), "adapter_names": names}


@torch.no_grad()
def logits(model, names):
    return model(**text(names), use_cache=False).logits


def assert_same_logits(pair, names):
    with models.compiled(pair[0]):
        ours = logits(pair[0], names)
    for row, expected in zip(ours, logits(pair[1], names), strict=True):
        assert error(row, expected) < 1e-4


def assert_same_text(pair, names, **settings):
    with models.compiled(pair[0]):
        ours = models.generate(pair[0], text(names), **settings)
    models.assert_same(ours, models.generate(pair[1], text(names), **settings))


def assert_one_trace(pair):
    assert_same_logits(pair, ["e", "e"])
    before = work(pair[0])
    for names in (["b", BASE, "e"], [BASE, BASE], ["b", "b", "e", "b"]):
        assert_same_logits(pair, names)
    assert work(pair[0]) == before


def test_every_private_name_is_where_we_look():
    assert _torch_private.missing(compat) == []


def test_every_mix_shares_the_traces_of_a_forward(pair):
    assert_same_logits(pair, ["e", "e"])
    before = work(pair[0])
    for names in MIXES:
        assert_same_logits(pair, names)
    with torch.inference_mode():
        assert_same_logits(pair, MIXES[0])
    assert work(pair[0]) == before


def test_every_mix_shares_the_traces_of_generate_and_a_token_is_one_call(pair):
    assert_same_text(pair, ["e", "e"])
    before = work(pair[0])
    for names in MIXES:
        assert_same_text(pair, names)
    assert_same_text(pair, MIXES[0], num_beams=2)
    assert work(pair[0]) == before
    assert models.calls_per_token(pair[0], text(MIXES[0])) == 1


def test_a_changed_adapter_is_never_stale(pair):
    before = logits(pair[1], MIXES[0])
    assert_same_text(pair, MIXES[0])
    for model in pair:
        layer = model.base_model.model.model.layers[1].self_attn.v_proj
        layer.lora_A["b"].weight.data.mul_(-2)
        layer.scaling["e"] = 0.7
    assert error(logits(pair[1], MIXES[0]), before) > 1e-2
    assert_same_logits(pair, MIXES[0])
    assert_same_text(pair, MIXES[0])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_broken_adapter_reaches_only_its_own_rows(pair, value):
    weights = [weight for name, weight in pair[0].named_parameters() if ".b." in name]
    saved, names = [weight.detach().clone() for weight in weights], ["e", "b", BASE, "c"]
    for weight in weights:
        weight.data.fill_(value)
    with models.compiled(pair[0]):
        ours = logits(pair[0], names)
    for weight, values in zip(weights, saved, strict=True):
        weight.data.copy_(values)
    assert not ours[1].isfinite().any()
    assert error(ours[[0, 2, 3]], logits(pair[1], names)[[0, 2, 3]]) < 1e-4


@torch.no_grad()
def test_bad_names_raise_as_in_peft():
    on = {"target_modules": ["v_proj"]}
    pair = adapted(models.tiny("llama", num_hidden_layers=1), e=on, dora={**on, "use_dora": True})
    assert_same_logits(pair, ["e", BASE, "e"])
    for names in (["e", "typo", "e"], ["e", BASE], ["e"] * 4, ["e", "dora", "e"]):
        messages = []
        for model in pair:
            with pytest.raises(ValueError, match="adapter") as raised:
                model(**models.prompt(5, 5, 5), adapter_names=names, use_cache=False)
            messages.append(str(raised.value))
        assert messages[0] == messages[1]
    assert_same_logits(pair, [BASE, "e", "e"])


def test_embeddings_biases_and_saved_heads():
    config = models.tiny("llama", num_hidden_layers=1, attention_bias=True).config
    e, b = {"target_modules": ["embed_tokens", "q_proj"]}, {"target_modules": ["v_proj"], "lora_bias": True}
    pair = adapted(transformers.LlamaForSequenceClassification(config), "SEQ_CLS", e=e, b=b)
    assert_one_trace(pair)


@torch.no_grad()
def test_a_hook_inside_an_adapter_sees_only_that_adapter_s_rows():
    pair = adapted(models.tiny("llama", num_hidden_layers=1), e={"target_modules": ["v_proj"]})
    assert_same_logits(pair, ["e", BASE, "e"])
    for model in pair:
        first = model.base_model.model.model.layers[0].self_attn.v_proj.lora_A["e"]
        first.register_forward_hook(lambda module, args, output: output - output.mean(0))
    for names in (["e", BASE, "e"], ["e", "e", BASE]):
        assert_same_logits(pair, names)


def in_bfloat16(**options):
    """The enabled model, its twin, and the twin in float32. The adapters stay in float32, as PEFT keeps them."""
    on = {"target_modules": ["v_proj", "lm_head"]}
    _, twin = adapted(models.tiny("llama", num_hidden_layers=1).bfloat16(), e=on, b=on)
    return enable_accel(copy.deepcopy(twin), strict=True, **options), twin, copy.deepcopy(twin).float()


@pytest.mark.parametrize("target", ["torch", "native"])
def test_bfloat16_is_as_close_as_eagers(target):
    model, twin, exact = in_bfloat16(target=target)
    with models.compiled(model):
        ours = logits(model, MIXES[0])
    assert error(ours, logits(exact, MIXES[0])) <= error(logits(twin, MIXES[0]), logits(exact, MIXES[0]))


def test_in_int8_a_row_gets_its_own_adapter_and_the_rounding_of_the_base_model():
    (model, _, exact), mix, plain = in_bfloat16(precision="int8"), MIXES[0], [BASE] * 3
    with models.compiled(model):
        ours = logits(model, mix)
    assert all(torch.equal(ours[row], logits(model, [name] * 3)[row]) for row, name in enumerate(mix))
    assert error(ours, logits(exact, mix)) < 2 * error(logits(model, plain), logits(exact, plain)) < 0.03


def test_a_base_model_that_bitsandbytes_has_quantized(tmp_path):
    pytest.importorskip("bitsandbytes")
    models.tiny("llama", num_hidden_layers=1, hidden_size=64, intermediate_size=64, head_dim=16).save_pretrained(
        tmp_path
    )
    config = transformers.BitsAndBytesConfig(load_in_4bit=True)
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    on = {"target_modules": ["v_proj"]}
    assert_one_trace(adapted(base, e=on, b=on))


def test_convolutions():
    torch.manual_seed(0)
    config = transformers.ViTConfig(hidden_size=16, num_attention_heads=2, num_hidden_layers=1, image_size=32)
    on = {"target_modules": ["projection"]}
    model, twin = adapted(transformers.ViTModel(config), None, e=on, b=on)
    pixels, counts = torch.randn(3, 3, 32, 32), []
    for names in (["e", "e", "e"], ["b", BASE, "e"]):
        with torch.no_grad(), models.compiled(model):
            ours, theirs = (each(pixels, adapter_names=names).last_hidden_state for each in (model, twin))
        assert error(ours, theirs) < 1e-4
        counts.append(work(model))
    assert counts[0] == counts[1]


def test_beams_with_an_encoder():
    on = {"target_modules": ["v"]}
    pair = adapted(models.tiny("t5", num_hidden_layers=1, num_decoder_layers=1), "SEQ_2_SEQ_LM", e=on, b=on)
    assert_same_text(pair, ["e", "b"], num_beams=2)
    before = work(pair[0])
    assert_same_text(pair, [BASE, "b", "e"], num_beams=3)
    assert work(pair[0]) == before, str(models.report(pair[0])["notes"])
