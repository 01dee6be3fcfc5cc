"""Rules for ops that read or write at positions that a tensor names."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from accelshim.compiler.lowering.registry import Context, Decline, rule
from accelshim.compiler.program import Value
from accelshim.compiler.program.sizes import inverse_permutation, same

aten = torch.ops.aten


def _adjacent(x: Value, indices: Sequence[Value | None]) -> tuple[list[int], list[Value], int]:
    """The permutation that makes the indexed dimensions neighbours, as NumPy's rules do; the indices; their axis."""
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if any(index.dtype in (torch.bool, torch.uint8) for index in given):
        raise Decline("a mask selects a number of elements that depends on the data")
    if dims[-1] - dims[0] < len(dims):
        return list(range(len(x.shape))), given, dims[0]
    return dims + [dim for dim in range(len(x.shape)) if dim not in dims], given, 0


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(b: Context, x: Value, indices: Sequence[Value | None]) -> Value:
    order, given, axis = _adjacent(x, indices)
    return b.index(b.permute(x, order), given, axis, wrap=True)


@rule(aten.index_put.default, aten._unsafe_index_put.default)
def _index_put(b: Context, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    values = b.cast(values, x.dtype)
    while values.shape and same(values.shape[0], 1):  # torch allows more of these than the indexed part has dimensions
        values = b.reshape(values, values.shape[1:])
    *skipped, last = indices
    if last is not None and last.dtype == torch.bool and all(index is None for index in skipped):
        rest = len(x.shape) - len(skipped) - len(last.shape)
        if len(values.shape) <= rest:  # the same values for whatever the mask selects
            mask = b.reshape(last, (*last.shape, *(1,) * rest))
            return b.where(mask, b.add(x, values) if accumulate else values, x)
    order, given, axis = _adjacent(x, indices)
    written = b.index_put(b.permute(x, order), values, given, axis, wrap=True, accumulate=accumulate)
    return b.permute(written, inverse_permutation(order))


@rule(aten.embedding.default)
def _embedding(b: Context, table: Value, ids: Value, *options: Any) -> Value:
    """Of a quantized table, only the rows that are read are unpacked."""
    if (cast := b.producer(table, "cast")) and cast.operands[0].dtype.itemsize == 1:
        table = cast.operands[0]
    elif (unpack := b.producer(table, "unpack")) and len(unpack.operands) == 1:
        return b.emit("unpack", [b.index(unpack.operands[0], [ids], 0, wrap=False)], b.dtype, b.shape, **unpack.attrs)
    return b.index(table, [ids], 0, wrap=False)


def _ranked(b: Context, x: Value) -> Value:
    """These ops take a 0-d tensor for one of a single element."""
    return x if x.shape else b.reshape(x, [1])


@rule(aten.index_select.default)
def _index_select(b: Context, x: Value, dim: int, index: Value) -> Value:
    x = _ranked(b, x)
    return b.reshape(b.index(x, [_ranked(b, index)], dim % len(x.shape), wrap=False), b.shape)


@rule(aten.index_copy.default)
def _index_copy(b: Context, x: Value, dim: int, index: Value, source: Value, accumulate: bool = False) -> Value:
    x, index, source = (_ranked(b, item) for item in (x, index, source))
    return b.reshape(b.index_put(x, source, [index], dim % len(x.shape), False, accumulate), b.shape)


@rule(aten.index_add.default)
def _index_add(b: Context, x: Value, dim: int, index: Value, source: Value, alpha: Any) -> Value:
    scaled = b.binary("bitwise_and" if x.dtype == torch.bool else "mul", source, b.operand(alpha, x.dtype))
    return _index_copy(b, x, dim, index, scaled, accumulate=True)


def coordinates(b: Context, index: Value, dim: int) -> list[Value]:
    """The indices that take `index` along `dim`, and each element's own position along the other dimensions."""
    rank = len(index.shape)
    return [index if d == dim % rank else b.positions(index.shape, d) for d in range(rank)]


@rule(aten.gather.default)
def _gather(b: Context, x: Value, dim: int, index: Value, sparse_grad: bool) -> Value:
    return b.reshape(b.index(_ranked(b, x), coordinates(b, _ranked(b, index), dim), 0, wrap=False), b.shape)


def _scatter(accumulate: bool, b: Context, x: Value, dim: int, index: Value, source: Any) -> Value:
    if any(same(size, 0) for size in index.shape):
        return x
    index, source = _ranked(b, index), b.stored(source, x.dtype)
    for d in range(len(source.shape)):
        source = b.slice(source, d, 0, index.shape[d])
    return b.reshape(b.index_put(_ranked(b, x), source, coordinates(b, index, dim), 0, False, accumulate), b.shape)


rule(aten.scatter.src, aten.scatter.value)(functools.partial(_scatter, False))
rule(aten.scatter_add.default)(functools.partial(_scatter, True))


@rule(aten.scatter_reduce.two)
def _scatter_reduce(b: Context, x: Value, dim: int, index: Value, source: Value, how: str, keeps: bool) -> Value:
    if how != "sum":
        raise Decline("it reduces by something other than a sum")
    return _scatter(True, b, x if keeps else _scatter(False, b, x, dim, index, 0), dim, index, source)


@rule(aten.masked_scatter.default)
def _masked_scatter(b: Context, x: Value, mask: Value, source: Value) -> Value:
    """How multimodal models put image tokens among the text: the n-th true position gets the n-th element."""
    flat = b.reshape(source, [b.example(2).numel()])
    if same(flat.shape[0], 0):
        raise Decline("its source is empty")
    mask = b.broadcast(mask, b.shape)
    flags = b.reshape(b.cast(mask, torch.int64), [b.node.meta["val"].numel()])
    counts = b.reshape(b.emit("cumsum", (flags,), flags.dtype, flags.shape, dim=0), b.shape)
    return b.where(mask, b.index(flat, [b.where(mask, b.sub(counts, 1), 0)], 0, wrap=False), x)
