"""Comparing sizes that may be symbolic, without making the trace guard on the answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def plain(size: Any) -> Any:
    """`size` as an int, if it can have only one value."""
    if isinstance(size, torch.SymInt) and size.node.expr.is_number:
        return int(size.node.expr)
    return size


def identity(item: Any) -> Any:
    """A hashable stand-in, equal only for items that are certainly the same. It tells 0.0 from -0.0."""
    if isinstance(item, tuple | list):
        return tuple(map(identity, item))
    if isinstance(item, SYMBOLIC):
        return item.node.expr
    return repr(item) if isinstance(item, float | bool) else item


def same(a: Any, b: Any) -> bool:
    """Whether two sizes or shapes are certainly equal. False may only mean that it is not known."""
    return identity(a) == identity(b)


def broadcast_shapes(*shapes: Sequence[Any]) -> tuple[Any, ...]:
    rank = max(map(len, shapes))
    result: list[Any] = [1] * rank
    for shape in shapes:
        for dim, size in enumerate(shape, rank - len(shape)):
            if result[dim] == 1:  # torch asked this of the same sizes while tracing, so no guard is new
                result[dim] = size
    return tuple(result)


def dense_strides(shape: Sequence[Any], order: Sequence[int] | None = None) -> tuple[Any, ...]:
    """The strides of a tensor without gaps, whose dimensions lie in `order`, outermost first."""
    strides: list[Any] = [0] * len(shape)
    step = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step = step * (1 if same(shape[dim], 0) else shape[dim])
    return tuple(strides)


def inverse_permutation(dims: Sequence[int]) -> list[int]:
    return sorted(range(len(dims)), key=dims.__getitem__)


def hint(size: Any) -> int:
    """The value that `size` had when it was traced. Use it only for a choice that is right for any value."""
    return size.node.hint if isinstance(size, SYMBOLIC) else size


def dense_like(shape: Sequence[Any], strides: Sequence[Any]) -> tuple[Any, ...]:
    """These strides with their gaps closed and nothing repeated; unchanged if they are dense already."""
    spanned = [dim for dim, size in enumerate(shape) if not same(size, 1)]
    order = sorted(spanned, key=lambda dim: -hint(strides[dim]))
    if any(same(strides[dim], 0) or same(shape[dim], 0) for dim in spanned):
        return dense_strides(shape)
    packed = dense_strides(shape, order)
    if all(same(packed[dim], strides[dim]) for dim in spanned):
        return tuple(strides)
    return dense_strides(shape, None if order == spanned else [*(set(range(len(shape))) - set(order)), *order])
