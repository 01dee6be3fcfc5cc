"""Rules for ops that sort, search and count. Mixtures of experts route their tokens with them."""

from __future__ import annotations

import math
from typing import Any

import torch

from accelshim.compiler.lowering.indexing import coordinates
from accelshim.compiler.lowering.registry import Context, Decline, LeaveToLibrary, rule
from accelshim.compiler.program import Value

aten = torch.ops.aten
_LONGEST_SEARCH = 1024  # each element is compared with every entry of the table


@rule(aten.sort.default)
def _sort(b: Context, x: Value, dim: int, descending: bool) -> list[Value]:
    if not x.shape:
        return [x, b.constant(0, torch.int64)]
    dim %= len(x.shape)
    keys = b.cast(x, torch.uint8) if x.dtype == torch.bool else x
    order = b.emit("argsort", (keys,), torch.int64, b.shape, dim=dim, descending=bool(descending))
    return [b.index(x, coordinates(b, order, dim), 0, wrap=False), order]


@rule(aten.sort.stable)
def _stable_sort(b: Context, x: Value, stable: bool, dim: int, descending: bool) -> list[Value]:
    return _sort(b, x, dim, descending)


@rule(aten.topk.default)
def _topk(b: Context, x: Value, count: Any, dim: int, largest: bool, ordered: bool) -> list[Value]:
    return _sort(b, x, dim, largest)


def _pairs(b: Context, x: Value, table: Value) -> tuple[Value, Value]:
    """Both in one dtype, and shaped to meet each element of `x` with the table's entries along a last dimension."""
    if table.shape[-1] > _LONGEST_SEARCH:
        raise Decline(f"it searches more than {_LONGEST_SEARCH} entries")
    dtype = torch.promote_types(x.dtype, table.dtype)
    rows = table.shape if len(table.shape) == 1 else (*table.shape[:-1], 1, table.shape[-1])
    return b.reshape(b.cast(x, dtype), (*x.shape, 1)), b.reshape(b.cast(table, dtype), rows)


@rule(aten.bucketize.Tensor)
def _bucketize(b: Context, x: Value, table: Value, narrow: bool, right: bool) -> Value:
    passed = b.unary("bitwise_not", b.binary("lt" if right else "le", *_pairs(b, x, table)))  # so NaN passes all
    return b.reshape(b.reduce("sum", b.cast(passed, b.dtype), [-1]), b.shape)


@rule(aten.searchsorted.Tensor)
def _searchsorted(b: Context, table: Value, x: Value, narrow: bool, right: bool, side: Any, sorter: Any) -> Value:
    if table.shape[-1] > _LONGEST_SEARCH:
        raise LeaveToLibrary("torch searches a long table by halves")
    return _bucketize(b, x, table, narrow, right or side == "right")  # a count needs no sorter


@rule(aten.isin.Tensor_Tensor)
def _isin(b: Context, x: Value, table: Value, unique: bool, invert: bool) -> Value:
    equal = b.binary("eq", *_pairs(b, x, b.reshape(table, [math.prod(table.shape)])))
    count = b.reshape(b.reduce("sum", b.cast(equal, torch.int32), [-1]), b.shape)
    return b.binary("eq" if invert else "ne", count, 0)


@rule(aten.histc.default)
def _histc(b: Context, x: Value, bins: Any, low: Any, high: Any) -> Value:
    if low == high:
        raise Decline("it takes its range from the data")
    x = b.cast(b.reshape(x, [math.prod(x.shape)]), torch.promote_types(x.dtype, torch.float32))
    inside = b.binary("bitwise_and", b.binary("ge", x, low), b.binary("le", x, high))
    slots = b.cast(b.where(inside, b.div(b.mul(b.sub(x, low), bins), high - low), 0), torch.int32)
    counts = b.full(b.shape, 0, torch.int32)
    return b.index_put(counts, b.cast(inside, torch.int32), [b.binary("minimum", slots, bins - 1)], 0, False, True)
