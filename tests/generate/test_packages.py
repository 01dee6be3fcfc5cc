"""Packages that earlier releases exported for a language model. Never make the fixtures again."""

from pathlib import Path

import pytest

from tests.generate.models import agree, assert_same, compiled, generate, pair, prompt


@pytest.mark.parametrize(
    ("file", "kind"),
    [
        ("format-1-llama", "llama"),  # by 0d4de43, for the torch target, with prompt_length=9
        ("format-1-t5", "t5"),  # the same
        ("format-1-ad0c289-llama", "llama"),  # for native, with prompt_length=9
    ],
)
def test_it_opens_and_runs_compiled(file, kind):
    package = Path(__file__).with_name(f"{file}.accelshim")
    model, twin = pair(kind, {"package": package}, seed=2)
    with compiled(model):
        assert_same(generate(model, prompt(9)), generate(twin, prompt(9)))
    if kind == "llama":
        for each in (model, twin):
            each.model.layers[1].self_attn.scaling = 2.0
        agree(model, twin, prompt(9))
