"""Traced code that asks whether it is traced gets eager's answer, unless it asks only to stay traceable."""

import ast
import importlib.util
from pathlib import Path

import pytest
import torch
import transformers
from diffusers.utils import torch_utils
from torch import nn
from transformers.pytorch_utils import compile_compatible_method_lru_cache
from transformers.utils import import_utils, output_capturing

from accelshim.compiler.capture import dynamo, eager_answers
from accelshim.compiler.capture.variables import ARGUMENTS, Variables
from tests.core.test_same_as_eager import Block, X, _no_grad, agree, enable  # noqa: F401
from tests.releases import needs


@pytest.mark.parametrize(
    "ask",
    [
        lambda x: torch.compiler.is_compiling(),
        lambda x: torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting(),
        lambda x: import_utils.is_torchdynamo_compiling() or import_utils.is_torchdynamo_exporting(),
        import_utils.is_tracing,
    ],
)
def test_the_users_code_takes_eagers_branch(enable, ask):  # noqa: F811
    agree(enable(Block(lambda self, x: -self.linear(x) if ask(x) else self.linear(x))), X)


def test_diffusers_is_told():
    assert eager_answers.is_told([(torch_utils.__name__, "randn_tensor"), (__name__, "forward")])
    assert not eager_answers.is_told([(import_utils.__name__, "is_tracing"), (__name__, "forward")])


@compile_compatible_method_lru_cache(maxsize=1)
def _ramp(count):
    return torch.arange(count)


def _with_helpers(self, x):
    token = output_capturing._active_collector.set(None)
    output_capturing._active_collector.reset(token)
    y = self.linear(x) + _ramp(8)
    if not import_utils.is_torchdynamo_compiling():
        torch._dynamo.mark_static_address(y)
    return y


def test_helpers_that_ask_only_to_stay_traceable_compile(enable):  # noqa: F811
    agree(enable(Block(_with_helpers)), X)


@pytest.mark.parametrize("holds", [lambda x: x.shape[0] < 3, lambda x: x < 2], ids=["size", "values"])
def test_a_check_is_still_made(enable, holds):  # noqa: F811
    def function(self, x):
        import_utils.torch_compilable_check(holds(x), "too much")
        return self.linear(x)

    agree(model := enable(Block(function)), X)
    with pytest.raises(ValueError, match="too much"):
        model(X.repeat(2, 1) * 3)
    agree(model, X)


def _functions(node, prefix=""):
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield prefix + child.name
            yield from _functions(child, f"{prefix}{child.name}.<locals>.")
        else:
            yield from _functions(child, f"{prefix}{child.name}." if isinstance(child, ast.ClassDef) else prefix)


@needs("transformers", "5.27", "some of them are newer")
@pytest.mark.parametrize("module", eager_answers._SAME_EITHER_WAY)
def test_the_functions_that_are_told_exist(module):
    tree = ast.parse(Path(importlib.util.find_spec(module).origin).read_text())
    assert set(eager_answers._SAME_EITHER_WAY[module]) <= set(_functions(tree))


class Logits(nn.Module):
    """A whole language model as one region."""

    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
        self.model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=20)
        ).eval()

    def forward(self, ids, **more):
        return self.model.forward(ids, use_cache=False, **more).logits


def _inputs(length, kind):
    ids = torch.arange(2 * length).view(2, length) % 20
    positions = torch.arange(length).expand(2, -1)
    return (ids,), {
        "ones": {"attention_mask": torch.ones_like(ids)},
        "left-padded": {"attention_mask": (ids > 1).long()},
        "in order": {"position_ids": positions.clone()},
        "packed": {"position_ids": positions % 3},
    }[kind]


@pytest.mark.parametrize(
    ("kind", "other", "has_mask"),
    [("ones", "left-padded", False), ("left-padded", "ones", True), ("in order", "packed", False)],
)
def test_transformers_makes_the_mask_that_it_makes_in_eager(kind, other, has_mask):
    module = Logits()
    with dynamo.tracing():
        captured = dynamo.capture(module, *_inputs(5, kind), Variables(tensors=(ARGUMENTS,)))
        guards = captured.guards()
    (attention,) = (node for node in captured.graph.graph.nodes if "scaled_dot_product" in str(node.target))
    assert (attention.kwargs["attn_mask"] is not None) == has_mask
    assert guards.reads_values and not guards.changes(module, *_inputs(9, kind))
    assert guards.changes(module, *_inputs(5, other))
