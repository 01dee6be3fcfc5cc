"""Each fusion fires on every spelling listed for it, leaves its near misses alone, and keeps the numbers."""

import math

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.normalization import RMSNorm
from diffusers.models.transformers.transformer_qwenimage import apply_rotary_emb_qwen
from transformers import activations
from transformers.integrations.sdpa_attention import repeat_kv
from transformers.models.llama.modeling_llama import rotate_half

from accelshim.base.options import Options
from accelshim.compiler import fused_ops
from accelshim.compiler.lowering import lower
from accelshim.compiler.passes import expand_fused
from tests.passes.graphs import CPU, assert_same, calls, compiled, optimized, tensors

X, HEADS, TABLE, HALF, ROW = (2, 5, 8), (2, 3, 5, 8), (5, 8), (5, 4), (2, 1, 8)
KEYS, MASK = (2, 3, 7, 8), (2, 1, 5, 7)
ROOT = math.sqrt(2 / math.pi)


def normed(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def pairs(x):
    return x.unflatten(-1, (-1, 2)).unbind(-1)


def wan_rope(x, cos, sin):
    a, b = pairs(x)
    cos, sin = cos[..., 0::2], sin[..., 1::2]
    out = torch.empty_like(x)
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out


def halves_rope(x, cos, sin, sign=1):
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin if sign > 0 else b * cos - a * sin), -1)


def stacked_rope(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)


def qwen_rope(x, parts):
    return apply_rotary_emb_qwen(x, torch.view_as_complex(parts.float()), use_real=False)


def scores(q, k):
    return q @ k.transpose(-1, -2)


def baddbmm_attention(q, k, v, mask=None):
    start = q.new_empty(*q.shape[:2], k.shape[1]) if mask is None else mask
    return torch.bmm(torch.baddbmm(start, q, k.mT, beta=int(mask is not None), alpha=0.3).softmax(-1), v)


def reshaped_attention(q, k, v, mask):
    weights = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(*q.shape[:3], k.shape[2]) + mask
    return torch.bmm(weights.softmax(-1).flatten(0, 1), v.flatten(0, 1))


def returns_weights(q, k, v):
    weights = scores(q, k).softmax(-1)
    return weights @ v, weights


FUSED = {
    "rms_norm": {
        "llama": (lambda x, w: w * normed(x.float()).to(x.dtype), X, (8,)),
        "gemma": (lambda x, w: (normed(x.float()) * (1 + w.float())).type_as(x), X, (8,)),
        "t5": (lambda x: x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6), X),
        "diffusers": (RMSNorm(8, 1e-6, elementwise_affine=False), X),
        "division": (lambda x: x / (1e-5 + (x * x).mean(2, keepdim=True)).sqrt(), X),
        "power": (lambda x: x * (x.square().mean(-1, keepdim=True) + 1e-6) ** -0.5, X),
        "transposed": (lambda x: normed(x.transpose(0, 1)).transpose(0, 1).view(-1), X),
    },
    "rope": {
        "interleaved": (lambda x, c, s: apply_rotary_emb(x, (c.float(), s.float())), HEADS, TABLE, TABLE),
        "split": (lambda x, c, s: apply_rotary_emb(x, (c, s), use_real_unbind_dim=-2), HEADS, TABLE, TABLE),
        "llama": (lambda x, c, s: x * c + rotate_half(x) * s, HEADS, TABLE, TABLE),
        "partial": (lambda x, c, s: s * rotate_half(y := x[..., :4]) + c * y, HEADS, HALF, HALF),
        "wan": (wan_rope, HEADS, TABLE, TABLE),
        "wan with wide tables": (lambda x, c, s: wan_rope(x, c.float(), s.float()), HEADS, TABLE, TABLE),
        "halves": (halves_rope, HEADS, HALF, HALF),
        "stacked": (stacked_rope, HEADS, HALF, HALF),
        "complex": (qwen_rope, (2, 5, 3, 8), (5, 4, 2)),
    },
    "gelu": {
        "gpt2": (activations.NewGELUActivation(), X),
        "fast": (activations.FastGELUActivation(), X),
        "erf": (activations.GELUActivation(use_gelu_python=True), X),
        "of a product": (lambda x: activations.NewGELUActivation()(2 * x + 1), X),
    },
    "attention": {
        "plain": (lambda q, k, v: (scores(q, k) / 3).softmax(-1) @ v, HEADS, KEYS, (2, 3, 7, 4)),
        "in 2-d": (lambda q, k, v: scores(q, k).softmax(-1) @ v, TABLE, (7, 8), (7, 8)),
        "masked": (
            lambda q, k, v, mask: (scores(q, k) * 0.3 + mask).softmax(-1, dtype=torch.float32).to(q.dtype) @ v,
            *(HEADS, KEYS, KEYS, MASK),
        ),
        "two biases": (
            lambda q, k, v, a, b: (scores(q, k) + a + b).softmax(-1) @ v,
            *(HEADS, KEYS, KEYS, MASK, (3, 5, 7)),
        ),
        "filled": (
            lambda q, k, v, mask: scores(q, k).masked_fill(mask > 1, -math.inf).softmax(-1) @ v,
            *(HEADS, KEYS, KEYS, MASK),
        ),
        "baddbmm": (baddbmm_attention, X, (2, 7, 8), (2, 7, 8)),
        "baddbmm with a mask": (baddbmm_attention, X, (2, 7, 8), (2, 7, 8), (2, 1, 7)),
        "reshaped": (reshaped_attention, HEADS, KEYS, KEYS, MASK),
    },
}

# Each of these is one op already, or lowers to the same ops with or without a pass.
UNCHANGED = {
    "rms_norm": (lambda x, w: F.rms_norm(x, (8,), w), X, (8,)),
    "gelu": (F.gelu, X),
    "ada_layer_norm": (lambda x, a, b: F.layer_norm(x, (8,)) * (1 + a) + b, X, ROW, ROW),
    "swiglu": (lambda a, b: F.silu(a) * b, X, X),
    "gated residual": (lambda x, gate, y: x + gate * y, X, ROW, X),
    "sdpa": (F.scaled_dot_product_attention, HEADS, KEYS, KEYS, MASK),
    "sdpa in 3-d": (F.scaled_dot_product_attention, X, (2, 7, 8), (2, 7, 4)),
    "sdpa in 5-d": (F.scaled_dot_product_attention, (4, *HEADS), KEYS, (1, 1, 7, 8), MASK),
}

NEAR_MISSES = {
    "rms_norm": {
        "another dimension": (lambda x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6), X),
        "another tensor": (lambda x, y: y * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6), X, X),
        "another power": (lambda x: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 1e-6), X),
        "dimension dropped": (lambda x: x * torch.rsqrt(x.pow(2).mean(-1) + 1e-6), (8, 8)),
        "times the root": (lambda x: x * torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6), X),
        "two dimensions": (lambda x: F.rms_norm(x, (5, 8)), X),
    },
    "rope": {
        "turned back": (lambda x, c, s: x * c + -rotate_half(x) * s, HEADS, TABLE, TABLE),
        "not negated": (lambda x, c, s: x * c + torch.cat(x.chunk(2, -1)[::-1], -1) * s, HEADS, TABLE, TABLE),
        "another tensor": (lambda x, y, c, s: x * c + rotate_half(y) * s, HEADS, HEADS, TABLE, TABLE),
        "another dimension": (lambda x, c: x * c + torch.cat((-x[4:], x[:4])) * c, (8, 8), (8, 8)),
        "pairs mixed up": (lambda x, c: x * c + torch.cat((-pairs(x)[1], pairs(x)[0]), -1) * c, HEADS, TABLE),
        "larger tables": (lambda x, c, s: x * c + rotate_half(x) * s, TABLE, HEADS, HEADS),
        "a reflection": (lambda *args: halves_rope(*args, sign=-1), HEADS, HALF, HALF),
    },
    "gelu": {
        "another constant": (lambda x: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.0447 * x**3))), X),
        "a square": (lambda x: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.044715 * x**2))), X),
        "another tensor": (lambda x, y: 0.5 * y * (1 + torch.erf(x / math.sqrt(2))), X, X),
        "not halved": (lambda x: x * (1 + torch.erf(x / math.sqrt(2))), X),
    },
    "attention": {
        "another dimension": (lambda q, k, v: scores(q, k).softmax(-2) @ v, HEADS, KEYS, KEYS),
        "weights returned": (returns_weights, HEADS, KEYS, KEYS),
        "capped": (lambda q, k, v: scores(q, k).tanh().softmax(-1) @ v, HEADS, KEYS, KEYS),
        "mask scaled": (lambda q, k, v, mask: ((scores(q, k) + mask) / 2).softmax(-1) @ v, HEADS, KEYS, KEYS, MASK),
        "small fill": (
            lambda q, k, v, mask: scores(q, k).masked_fill(mask > 0, -2.0).softmax(-1) @ v,
            *(HEADS, KEYS, KEYS, MASK),
        ),
        "weights on the right": (lambda q, k, v: v @ scores(q, k).softmax(-1), HEADS, HEADS, (2, 3, 4, 5)),
    },
}


def rows(table):
    return [pytest.param(name, case, id=f"{name}: {label}") for name in table for label, case in table[name].items()]


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)], ids=["fp32", "bf16"])
@pytest.mark.parametrize(("name", "case"), rows(FUSED))
def test_fires_and_keeps_the_numbers(name, case, dtype, dynamic):
    function, *shapes = case
    inputs = tensors(*shapes, dtype=dtype)
    graph, fired = optimized(function, inputs, dynamic=dynamic)
    assert fired.get(name) == 1
    op = torch.ops.aten.gelu.default if name == "gelu" else getattr(fused_ops, name)
    assert calls(graph, op) == 1
    expected = function(*inputs)
    assert_same(graph(*inputs), expected, strides=True)
    if not dynamic:
        assert_same(compiled(graph)(inputs), expected)
        expand_fused(graph)
        assert not calls(graph, *fused_ops.DEFINITIONS)
        assert_same(graph(*inputs), expected, strides=True)


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, True), (torch.bfloat16, False)], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", UNCHANGED)
def test_what_no_pass_changes_is_not_counted(name, dtype, dynamic):
    function, *shapes = UNCHANGED[name]
    inputs = tensors(*shapes, dtype=dtype)
    graph, fired = optimized(function, inputs, dynamic=dynamic)
    assert fired == {}
    assert_same(graph(*inputs), expected := function(*inputs), strides=True)
    if not dynamic:
        assert_same(compiled(graph)(inputs), expected)
        expand_fused(graph)
        assert_same(graph(*inputs), expected, strides=True)


@pytest.mark.parametrize(("name", "case"), rows(FUSED))
def test_what_is_counted_changes_the_program(name, case):
    function, *shapes = case
    graphs = [optimized(function, tensors(*shapes), disable=off)[0] for off in ([], [name])]
    assert len({lower(graph, CPU, Options()).text for graph in graphs}) == 2


@pytest.mark.parametrize(("name", "case"), rows(NEAR_MISSES))
def test_a_near_miss_is_left_alone(name, case):
    function, *shapes = case
    inputs = tensors(*shapes)
    graph, fired = optimized(function, inputs)
    assert name not in fired
    assert_same(graph(*inputs), function(*inputs))


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("spelling", ["added", "filled", "chosen"])
def test_written_attention_keeps_what_eager_gives_a_row_that_sees_nothing(spelling, hidden):
    def function(q, k, v, visible):
        masked = {
            "added": lambda s: s + torch.where(visible, 0.0, hidden),
            "filled": lambda s: s.masked_fill(~visible, hidden),
            "chosen": lambda s: torch.where(visible, s, hidden),
        }[spelling](scores(q, k))
        return masked.softmax(-1) @ v

    visible = torch.ones(5, 7, dtype=torch.bool).tril(-1)
    inputs = [*tensors(HEADS, KEYS, KEYS), visible]
    graph, fired = optimized(function, inputs)
    expected = function(*inputs)
    assert fired["attention"] == 1
    assert expected[:, :, 0].isnan().all() == (hidden == -math.inf)
    assert_same(graph(*inputs), expected)
    assert_same(compiled(graph)(inputs), expected)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("attend", [F.scaled_dot_product_attention, lambda q, k, v: scores(q, k).softmax(-1) @ v])
def test_repeated_keys_and_values_are_read_in_place(attend, groups):
    def function(q, k, v):
        return attend(q, repeat_kv(k, 6 // groups), repeat_kv(v, 6 // groups))

    inputs = tensors((2, 6, 5, 8), (2, groups, 7, 8), (2, groups, 7, 8))
    graph, _ = optimized(function, inputs, dynamic=True)
    (node,) = graph.graph.find_nodes(op="call_function", target=fused_ops.attention)
    assert [operand.op for operand in node.args[:3]] == ["placeholder"] * 3
    assert_same(graph(*inputs), function(*inputs))


def test_tiled_heads_are_not_taken_for_grouped_ones():
    def function(q, k):
        tiled = k[:, None].expand(2, 3, 2, 7, 8).reshape(2, 6, 7, 8)
        return F.scaled_dot_product_attention(q, tiled, tiled)

    inputs = tensors((2, 6, 5, 8), (2, 2, 7, 8))
    graph, _ = optimized(function, inputs)
    assert_same(graph(*inputs), function(*inputs))
