"""Classes of ATen operators that a device record restricts."""

from __future__ import annotations

import functools
from typing import Any

import torch

_ARITHMETIC = frozenset(
    {"arange", "cumsum", "cumprod", "cummax", "cummin", "mm", "bmm", "addmm", "dot", "floor_divide", "isin", "equal"}
    | {"sort", "topk", "max", "min", "argmax", "argmin", "aminmax", "searchsorted", "bucketize", "rsub"}
)
TAKE_HOST_INDICES = frozenset({"index", "index_put", "_index_put_impl", "_unsafe_index"})
_ONLY_MOVES = frozenset({"clone", "where", "masked_fill", "fill"})


def op_name(op: Any) -> str:
    """`aten.add_.Tensor` is "add": the in-place and out-of-place forms share their limits."""
    return op.overloadpacket.__name__.rstrip("_")


@functools.cache
def is_arithmetic(op: Any) -> bool:
    """Whether `op` computes on its operands' values, as opposed to moving them or indexing with them."""
    tagged = torch.Tag.pointwise in op.tags or torch.Tag.reduction in op.tags
    return (tagged or op_name(op) in _ARITHMETIC) and op_name(op) not in _ONLY_MOVES


@functools.cache
def is_random(op: Any) -> bool:
    # Attention and recurrent kernels carry the tag for the sake of a dropout that inference leaves off.
    optional = any(word in op_name(op) for word in ("attention", "rnn", "lstm", "gru"))
    return torch.Tag.nondeterministic_seeded in op.tags and not optional
