"""Rules for ops that move elements to positions known without looking at any data."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from accelshim.compiler.lowering.registry import Context, Decline, rounded, rule
from accelshim.compiler.program import Value
from accelshim.compiler.program.sizes import dense_like, hint, same

aten = torch.ops.aten


@rule(aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.unsqueeze.default)
@rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _reshape(b: Context, x: Value, *args: Any) -> Value:
    return b.reshape(x, b.shape)


@rule(aten.expand.default)
def _expand(b: Context, x: Value, *args: Any) -> Value:
    return b.broadcast(x, b.shape)


@rule(aten.permute.default)
def _permute(b: Context, x: Value, dims: Sequence[int]) -> Value:
    return b.permute(x, dims)


@rule(aten.transpose.int, aten.t.default)
def _transpose(b: Context, x: Value, *dims: int) -> Value:
    return b.transpose(x, *dims) if len(x.shape) > 1 else x


def _from_start(index: Any, size: Any) -> Any:
    """Where a slice that is not empty begins."""
    if index is None or index >= 0:
        return 0 if index is None else index
    return torch.sym_max(index + size, 0)


@rule(aten.slice.Tensor)
def _slice(b: Context, x: Value, dim: int, start: Any, end: Any, step: Any) -> Value:
    return b.slice(x, dim, _from_start(start, x.shape[dim]), b.shape[dim], step)


@rule(aten.select.int)
def _select(b: Context, x: Value, dim: int, index: Any) -> Value:
    if b.varies(index):
        return b.index(x, [b.operand(index, torch.int64)], dim % len(x.shape), wrap=True)
    return b.reshape(b.slice(x, dim, _from_start(index, x.shape[dim]), 1), b.shape)


@rule(aten.slice_scatter.default)
def _slice_scatter(b: Context, x: Value, source: Value, dim: int, start: Any, end: Any, step: Any) -> Value:
    return b.update_slice(x, b.cast(source, x.dtype), dim, _from_start(start, x.shape[dim]), step)


@rule(aten.select_scatter.default)
def _select_scatter(b: Context, x: Value, source: Value, dim: int, index: Any) -> Value:
    if b.varies(index):
        return b.index_put(x, b.cast(source, x.dtype), [b.operand(index, torch.int64)], dim % len(x.shape), wrap=True)
    return _slice_scatter(b, x, _unsqueeze(b, source, dim), dim, index, None, 1)


@rule(aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split.Tensor)
def _split(b: Context, x: Value, sizes: Any, dim: int) -> list[Value]:
    sizes = [part.shape[dim] for part in b.node.meta["val"]]
    starts = itertools.accumulate(sizes, initial=0)
    return [b.slice(x, dim, start, size) for size, start in zip(sizes, starts, strict=False)]


@rule(aten.unbind.int)
def _unbind(b: Context, x: Value, dim: int) -> list[Value]:
    return [_select(b, x, dim, index) for index in range(len(b.node.meta["val"]))]


@rule(aten.cat.default)
def _cat(b: Context, parts: Sequence[Value], dim: int) -> Value:
    return b.cat([b.cast(part, b.dtype) for part in parts if not same(part.shape, (0,))], dim)


@rule(aten.stack.default)
def _stack(b: Context, parts: Sequence[Value], dim: int) -> Value:
    return _cat(b, [_unsqueeze(b, part, dim) for part in parts], dim)


def _unsqueeze(b: Context, x: Value, dim: int) -> Value:
    dim %= len(x.shape) + 1
    return b.reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))


@rule(aten.flip.default)
def _flip(b: Context, x: Value, dims: Sequence[int]) -> Value:
    return b.flip(x, dims)


@rule(aten.repeat.default)
def _repeat(b: Context, x: Value, counts: Sequence[Any]) -> Value:
    sizes = (1,) * (len(counts) - len(x.shape)) + x.shape
    pairs = [(1, count) for count in counts], [(size, size) for size in sizes]
    dims = [dim for pair in zip(*pairs, strict=True) for dim in pair if not same(dim[1], 1)]
    spread = b.broadcast(b.reshape(x, [old for old, _ in dims]), [new for _, new in dims])
    return b.reshape(spread, b.shape)


@rule(aten.roll.default)
def _roll(b: Context, x: Value, shifts: Sequence[Any], dims: Sequence[int]) -> Value:
    if not dims or not x.shape:
        x, dims = b.reshape(x, [math.prod(x.shape)]), [0]
    for shift, dim in zip(shifts, dims, strict=True):
        moved = shift % x.shape[dim]
        kept = x.shape[dim] - moved
        x = b.cat([b.slice(x, dim, kept, moved), b.slice(x, dim, 0, kept)], dim)
    return b.reshape(x, b.shape)


@rule(aten.constant_pad_nd.default)
def _constant_pad(b: Context, x: Value, counts: Sequence[Any], value: Any) -> Value:
    x, low, high = _cropped(b, x, counts)
    return b.pad(x, low, high, rounded(float(value) if isinstance(value, torch.SymFloat) else value, x.dtype))


def _cropped(b: Context, x: Value, counts: Sequence[Any]) -> tuple[Value, list[Any], list[Any]]:
    """Apply the negative counts of `F.pad`, and return what is left to add before and after each dimension."""
    low, high = ([0] * (len(x.shape) - len(counts) // 2) + list(counts[side::2])[::-1] for side in (0, 1))
    for dim, size in enumerate(x.shape):
        first, last = (-count if count < 0 else 0 for count in (low[dim], high[dim]))
        if first + last > size:
            raise Decline("it crops more than there is")
        x = b.slice(x, dim, first, size - first - last)
        low[dim], high[dim] = low[dim] + first, high[dim] + last
    return x, low, high


def _edge_pad(reflect: bool, b: Context, x: Value, counts: Sequence[Any]) -> Value:
    """Each face, edge and corner is a view of `x`, so that a target can write it straight into the result."""
    if not counts:
        return x
    dim, (*inner, before, after) = -(len(counts) // 2), counts
    size = x.shape[dim]
    if reflect:
        ends = [
            b.flip(b.slice(x, dim, start, count), [dim]) if count > 0 else None
            for start, count in ((1, before), (size - 1 - after, after))
        ]
    else:
        ends = [
            b.broadcast(b.slice(x, dim, start, 1), _with(x.shape, dim, count)) if count > 0 else None
            for start, count in ((0, before), (size - 1, after))
        ]
    x = b.cat([_edge_pad(reflect, b, part, inner) for part in (ends[0], x, ends[1]) if part is not None], dim)
    return b.slice(x, dim, -before if before < 0 else 0, b.shape[dim])


def _with(shape: Sequence[Any], dim: int, size: Any) -> list[Any]:
    return [size if d == dim % len(shape) else old for d, old in enumerate(shape)]


for _rank in (1, 2, 3):
    rule(getattr(aten, f"reflection_pad{_rank}d").default)(functools.partial(_edge_pad, True))
    rule(getattr(aten, f"replication_pad{_rank}d").default)(functools.partial(_edge_pad, False))


def _triangle(kind: str, b: Context, x: Value, diagonal: Any) -> Value:
    rows, columns = (b.positions(x.shape[-2:], dim) for dim in (0, 1))
    return b.where(b.binary(kind, b.sub(columns, rows), b.operand(diagonal, torch.int64)), x, 0)


rule(aten.tril.default)(functools.partial(_triangle, "le"))
rule(aten.triu.default)(functools.partial(_triangle, "ge"))


@rule(aten.diagonal.default)
def _diagonal(b: Context, x: Value, offset: int, first: int, second: int) -> Value:
    pair = [first % len(x.shape), second % len(x.shape)]
    x = b.permute(x, [*(dim for dim in range(len(x.shape)) if dim not in pair), *pair])
    columns = x.shape[-1]
    flat = b.reshape(x, (*x.shape[:-2], x.shape[-2] * columns))
    return b.slice(flat, -1, offset if offset >= 0 else -offset * columns, b.shape[-1], columns + 1)


@rule(aten.unfold.default)
def _unfold(b: Context, x: Value, dim: int, size: int, step: int) -> Value:
    if not x.shape:
        return b.reshape(x, b.shape)
    dim %= len(x.shape)
    windows = (b.shape[dim], size)
    taken = b.index(x, [b.add(b.mul(b.positions(windows, 0), step), b.positions(windows, 1))], dim, wrap=False)
    return b.permute(taken, [*(d for d in range(len(b.shape)) if d != dim + 1), dim + 1])


@rule(aten.as_strided.default)
def _as_strided(b: Context, x: Value, shape: Sequence[Any], strides: Sequence[Any], offset: Any) -> Value:
    """Reads the elements that eager's layout of `x` has at those addresses."""
    fake = b.example(0)
    if offset is not None or not same(dense_like(fake.shape, fake.stride()), fake.stride()):
        raise Decline("it reads memory outside its argument")
    memory = b.permute(x, sorted(range(fake.dim()), key=lambda dim: -hint(fake.stride(dim))))
    steps = [b.mul(b.positions(b.shape, dim), stride) for dim, stride in enumerate(strides)]
    addresses = functools.reduce(b.add, steps, b.constant(0, torch.int64))
    return b.index(b.reshape(memory, [math.prod(x.shape)]), [addresses], 0, wrap=False)
