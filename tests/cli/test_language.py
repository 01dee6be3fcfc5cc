import re
import runpy
import sys

import pytest
import torch

from tests.cli.support import ROOT
from tests.generate.models import report, tiny, tokenizer

TEMPLATE = "{% for m in messages %}w3 {{ m['content'] }} {% endfor %}{% if add_generation_prompt %}w3{% endif %}"


def saved(kind="llama", template=TEMPLATE):
    model, words = tiny(kind), tokenizer()
    words.chat_template = template
    for part in (model, words):
        part.save_pretrained("model")
    return model, words


def answer(model, words, ids, **settings):
    output = model.generate(torch.tensor([ids]), max_new_tokens=5, **settings)[0]
    return words.decode(output[1 if model.config.is_encoder_decoder else len(ids) :], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("kind", "template", "ids", "beams"),
    [("llama", TEMPLATE, [3, 5, 9, 3], 1), ("llama", None, [5, 9], 2), ("t5", None, [5, 9], 1)],
)
def test_run_prints_the_answer(accelshim, kind, template, ids, beams):
    model, words = saved(kind, template)
    flags = ("--max-new-tokens", 5, "--set", f"num_beams={beams}", "--no-compile", "--quiet")
    assert (
        accelshim("run", "model", "--prompt", "w5 w9", *flags).out == answer(model, words, ids, num_beams=beams) + "\n"
    )


def test_run_and_bench_compile(accelshim):
    model, words = saved()
    flags = ("--prompt", "w5 w9", "--max-new-tokens", 5, "--strict", "--target", "torch")
    out = accelshim("run", "model", *flags).out
    assert out.startswith(answer(model, words, [3, 5, 9, 3]) + "\n") and re.search(r"[1-9]\d* compiled, 0 eager", out)
    out = accelshim("bench", "model", *flags, "--no-inductor", "--rounds", 1).out
    assert re.search(r"accelshim .* 5 of 5", out) and re.search(r"[1-9]\d* compiled, 0 eager", out)


def test_bench_in_int8_gives_the_kl_divergence(accelshim):
    saved()
    flags = ("--prompt", "w5 w9", "--max-new-tokens", 40, "--no-inductor", "--rounds", 1, "--precision", "int8")
    assert 0 < float(re.search(r"the 44 tokens .* mean KL (\S+),", accelshim("bench", "model", *flags).out)[1]) < 0.01


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model"], "add --prompt"),
        (["model", "--prompt", "w5", "--steps", 3], "leave out --steps"),
        (["model", "--prompt", "w5", "--set", "temprature=1"], "Did you mean 'temperature'?"),
        (["model", "--prompt", "w5", "--set", "temperature=0,7"], "no comma"),
        (["model", "--prompt", "w5", "--set", "top_k=many"], "takes a number"),
        (["model", "--prompt", "w5", "--set", "do_sample=true", "--set", "temperature=-1.0"], "temperature"),
        (["model", "--prompt", ""], "no tokens"),
        (["tiny:flux", "--max-new-tokens", 5], "is for a language model"),
    ],
)
def test_bad_input_gets_a_message(accelshim, words, message):
    saved(template=None)
    result = accelshim("run", *words, "--no-compile")
    assert result.status == 2 and message in result.err


def test_the_chat_example_gives_the_answers_of_a_fresh_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    twin, words = saved()
    flags = ["--model", "model", "--dtype", "float32", "--device", "cpu", "--tokens", "5"]
    monkeypatch.setattr(sys, "argv", ["chat.py", "w5 w9", "w30", "w7 w8", *flags])
    monkeypatch.setenv("ACCELSHIM_TARGET", "torch")
    found = runpy.run_path(str(ROOT / "examples/chat.py"), run_name="__main__")
    assert len(found["chat"]) == 6 and found["kept"] > 10
    assert report(found["model"])["compiled_calls"] >= 15 and not report(found["model"])["eager_calls"]
    for turn in (1, 3, 5):
        ids = words.apply_chat_template(found["chat"][:turn], add_generation_prompt=True)["input_ids"]
        assert found["chat"][turn]["content"] == answer(twin, words, ids)
