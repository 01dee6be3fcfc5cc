"""Each composite op, spelt in the simple ones. This is also the exact statement of what it means."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

import torch

from accelshim.compiler.program.builder import Builder
from accelshim.compiler.program.ir import Op, Output, Program, Value
from accelshim.compiler.program.ops import COMPOSITES
from accelshim.compiler.program.unpacking import unpack


def expand(program: Program, kinds: Collection[str] | Callable[[Op], bool] = COMPOSITES) -> Program:
    """A concrete program with the composites of these kinds, or those that this function picks, spelt out."""
    picks = kinds if callable(kinds) else lambda op: op.kind in kinds
    if not any(op.kind in COMPOSITES and picks(op) for op in program.ops):
        return program
    b = Builder()
    new = {i.value.id: b.input(i.value.dtype, i.value.shape, i.strides, i.host) for i in program.inputs}
    for op in program.ops:
        b.origin = op.origin
        operands = [new[operand.id] for operand in op.operands]
        if op.kind in COMPOSITES and picks(op):
            (result,) = op.results
            if 0 in result.shape:
                new[result.id] = b.full(result.shape, 0, result.dtype)
            else:
                new[result.id] = b.cast(SPELLINGS[op.kind](b, *operands, **op.attrs), result.dtype)
        else:
            results = b.append(op.kind, operands, op.attrs, [(r.dtype, r.shape) for r in op.results])
            new.update(zip((result.id for result in op.results), results, strict=True))
    outputs = [Output(new[output.value.id], output.strides) for output in program.outputs]
    return b.finish(outputs, [(new[target.id], new[value.id]) for target, value in program.updates])


def _softmax(b: Builder, x: Value, *, dim: int) -> Value:
    x = b.widen(x)
    weights = b.unary("exp", b.sub(x, b.reduce("max", x, [dim])))
    return b.div(weights, b.reduce("sum", weights, [dim]))


def _rms_norm(b: Builder, x: Value, *, eps: float) -> Value:
    x = b.widen(x)
    return b.mul(x, b.unary("rsqrt", b.add(b.mean(b.mul(x, x), [-1]), eps)))


def _layer_norm(b: Builder, x: Value, *, eps: float) -> Value:
    x = b.widen(x)
    return _rms_norm(b, b.sub(x, b.mean(x, [-1])), eps=eps)


def _group_norm(b: Builder, x: Value, weight: Value, bias: Value, *, groups: int, eps: float) -> Value:
    rows = b.reshape(x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    normal = b.reshape(_layer_norm(b, rows, eps=eps), x.shape)
    scale, shift = (b.along(b.cast(vector, normal.dtype), 1, len(x.shape)) for vector in (weight, bias))
    return b.add(b.mul(normal, scale), shift)


def _rope(b: Builder, x: Value, cos: Value, sin: Value, *, interleaved: bool) -> Value:
    x, cos, sin = map(b.widen, (x, cos, sin))
    half = x.shape[-1] // 2
    pairs, width = (b.reshape(x, (*x.shape[:-1], half, 2)), 1) if interleaved else (x, half)
    rotated = b.cat([b.unary("neg", b.slice(pairs, -1, width, width)), b.slice(pairs, -1, 0, width)], -1)
    return b.add(b.mul(x, cos), b.mul(b.reshape(rotated, x.shape), sin))


def _attention(
    b: Builder, query: Value, key: Value, value: Value, mask: Value | None = None, *, scale: float, causal: bool
) -> Value:
    query, key, value = map(b.widen, (query, key, value))
    batch, heads, length, width = query.shape
    groups, keys = key.shape[1:3]
    shape = (batch, heads, length, value.shape[-1])
    if keys == 0:
        return b.full(shape, 0, query.dtype)
    rows = (batch, groups, heads // groups * length)  # the heads that share a key become more rows, so none is copied
    scores = b.matmul(b.reshape(query, (*rows, width)), b.transpose(key))
    scores = b.mul(b.reshape(scores, (batch, heads, length, keys)), scale)
    if mask is not None:
        hides = mask.dtype == torch.bool
        scores = b.where(mask, scores, -math.inf) if hides else b.add(scores, b.cast(mask, scores.dtype))
    if causal:
        seen = b.binary("le", b.positions((length, keys), 1), b.positions((length, keys), 0))
        scores = b.where(seen, scores, -math.inf)
    top = b.reduce("max", scores, [3])
    blind = b.binary("eq", top, -math.inf)
    weights = b.unary("exp", b.sub(scores, b.where(blind, 0, top)))
    mixed = b.reshape(b.matmul(b.reshape(weights, (*rows, keys)), value), shape)
    return b.div(mixed, b.where(blind, 1, b.reduce("sum", weights, [3])))


def _upsample_nearest(b: Builder, x: Value, *, factors: tuple[int, ...]) -> Value:
    outer, pairs = x.shape[: -len(factors)], list(zip(x.shape[-len(factors) :], factors, strict=True))
    spread = b.reshape(x, (*outer, *(n for size, _ in pairs for n in (size, 1))))
    spread = b.broadcast(spread, (*outer, *(n for pair in pairs for n in pair)))
    return b.reshape(spread, (*outer, *map(math.prod, pairs)))


def _resample(b: Builder, x: Value, indices: Value, weights: Value, *, dim: int) -> Value:
    taps = b.widen(b.index(x, [indices], dim, wrap=False))
    weights = b.reshape(b.widen(weights), (*weights.shape, *[1] * (len(x.shape) - dim - 1)))
    return b.reshape(b.reduce("sum", b.mul(taps, weights), [dim]), (*x.shape[:dim], *taps.shape[dim + 1 :]))


def membership(b: Builder, ends: Value, size: Any) -> Value:
    """Whether each of `size` positions lies in each group, as [groups, size]."""
    starts = b.pad(b.slice(ends, 0, 0, ends.shape[0] - 1), [1], [0])
    positions = b.cast(b.iota(size, torch.int32), ends.dtype)
    after, before = (b.binary(kind, positions, b.along(edge, 0, 2)) for kind, edge in (("ge", starts), ("lt", ends)))
    return b.binary("bitwise_and", after, before)


def _grouped_matmul(b: Builder, x: Value, weights: Value, ends: Value) -> Value:
    """With fixed shapes, every row has to meet every matrix."""
    groups, rows = weights.shape[0], x.shape[0]
    every = b.matmul(b.broadcast(x, (groups, *x.shape)), weights)
    own = b.where(b.reshape(membership(b, ends, rows), (groups, rows, 1)), every, 0)
    return b.reshape(b.reduce("sum", own, [0]), every.shape[1:])


SPELLINGS: dict[str, Callable[..., Value]] = {
    "softmax": _softmax,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "rope": _rope,
    "attention": _attention,
    "upsample_nearest": _upsample_nearest,
    "grouped_matmul": _grouped_matmul,
    "unpack": unpack,
    "resample": _resample,
}
