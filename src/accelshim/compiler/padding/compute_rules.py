"""Rules for the ops that compute. Each takes the builder, the op and its result's padded shape."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from accelshim.compiler.padding.padder import Padder, not_proven, resized
from accelshim.compiler.program import Op, Size, Value
from accelshim.compiler.program.ops import COMPARISONS

Shape = tuple[int, ...]
_DIVISIONS = ("floor_divide", "remainder", "fmod")


def same_op(b: Padder, op: Op, operands: Sequence[Value], shape: Sequence[int]) -> Value:
    if b.bucket.varies(tuple(op.attrs.values())):
        raise not_proven(op, "one of its settings depends on a padded size")
    attrs = {name: b.bucket.fixed(item) for name, item in op.attrs.items()}
    return b.emit(op.kind, operands, op.results[0].dtype, shape, **attrs)


def _need_unpadded(b: Padder, op: Op, what: str, sizes: Iterable[Size]) -> None:
    if any(map(b.bucket.is_padded, sizes)):
        raise not_proven(op, f"{what} would be padded")


def _extreme(dtype: torch.dtype, greatest: bool) -> Any:
    if dtype.is_floating_point:
        return math.inf if greatest else -math.inf
    if dtype is torch.bool:
        return greatest
    return torch.iinfo(dtype).max if greatest else torch.iinfo(dtype).min


def constant(b: Padder, op: Op, shape: Shape) -> Value:
    (result,), value = op.results, op.attrs["value"]
    if result.dtype in (torch.float16, torch.bfloat16):
        b.unrounded[result.id] = b.number(value, torch.float32)
    return b.number(value, result.dtype)


def iota(b: Padder, op: Op, shape: Shape) -> Value:
    return b.iota(shape[0], op.results[0].dtype)


def elementwise(b: Padder, op: Op, shape: Shape) -> Value:
    (result,) = op.results
    operands = [b.padded(x, shape if x.shape else ()) for x in op.operands]
    if op.kind in _DIVISIONS and not result.dtype.is_floating_point:  # by zero, or of the least integer by -1
        operands = [b.masked(x, result.shape, 1) if x.shape else x for x in operands]
    unrounded = [b.unrounded.get(x.id) for x in op.operands]
    if op.kind not in COMPARISONS and op.kind != "cast" and any(unrounded):
        wide = [number or b.widen(x) for number, x in zip(unrounded, operands, strict=True)]
        return b.cast(b.emit(op.kind, wide, torch.float32, shape), result.dtype)
    return same_op(b, op, operands, shape)


def reduce(b: Padder, op: Op, shape: Shape) -> Value:
    (x,), how, dims = op.operands, op.attrs["how"], op.attrs["dims"]
    identity = {"sum": 0, "prod": 1}[how] if how in ("sum", "prod") else _extreme(x.dtype, how.endswith("min"))
    return b.reduce(how, b.masked(b.padded(x), x.shape, identity, dims), dims)


def along_dim(b: Padder, op: Op, shape: Shape) -> Value:
    """`softmax`, and `cumsum`, which some devices compute as a product with a triangle that lets NaN through."""
    (x,), identity = op.operands, 0 if op.kind == "cumsum" else -math.inf
    return same_op(b, op, [b.masked(b.padded(x, shape), x.shape, identity, [op.attrs["dim"]])], shape)


def argsort(b: Padder, op: Op, shape: Shape) -> Value:
    """A sort at full length is stable, so padding that equals the last in order stays behind it."""
    (true,), dim, descending = op.operands, op.attrs["dim"], op.attrs["descending"]
    x = b.padded(true)
    if not b.bucket.is_padded(true.shape[dim]):
        return same_op(b, op, [x], resized(x.shape, dim, min(shape[dim], x.shape[dim])))
    last = math.nan if x.dtype.is_floating_point and not descending else _extreme(x.dtype, not descending)
    return same_op(b, op, [b.masked(x, true.shape, last, [dim])], x.shape)


def norm(b: Padder, op: Op, shape: Shape) -> Value:
    (true,), last = op.operands, len(shape) - 1
    x = b.padded(true, shape)
    if not b.bucket.is_padded(true.shape[last]):
        return same_op(b, op, [x], shape)

    def mean(y: Value) -> Value:
        return b.div(b.reduce("sum", b.masked(y, true.shape, 0, [last]), [last]), b.number(true.shape[last], y.dtype))

    x = b.widen(x)
    x = b.sub(x, mean(x)) if op.kind == "layer_norm" else x
    scale = b.unary("rsqrt", b.add(mean(b.mul(x, x)), b.number(op.attrs["eps"], x.dtype)))
    return b.cast(b.mul(x, scale), true.dtype)


def rope(b: Padder, op: Op, shape: Shape) -> Value:
    _need_unpadded(b, op, "the dimension that it rotates", op.results[0].shape[-1:])
    return same_op(b, op, [b.padded(x, shape) for x in op.operands], shape)


def matmul(b: Padder, op: Op, shape: Shape) -> Value:
    left, right = op.operands
    inner = min(b.bucket.capacity(left.shape[-1]), b.bucket.capacity(right.shape[-2]))
    batch = shape[:-2] if len(right.shape) > 2 else ()
    x = b.masked(b.padded(left, (*shape[:-1], inner)), left.shape, 0, [len(shape) - 1])
    y = b.masked(b.padded(right, (*batch, inner, shape[-1])), right.shape, 0, [len(batch)])
    return b.matmul(x, y)


def grouped_matmul(b: Padder, op: Op, shape: Shape) -> Value:
    rows, weights, ends = op.operands
    _need_unpadded(b, op, "more than its rows", (rows.shape[1], *weights.shape, *ends.shape))
    return same_op(b, op, [b.padded(x) for x in op.operands], (b.padded(rows).shape[0], b.padded(weights).shape[2]))


def unpack(b: Padder, op: Op, shape: Shape) -> Value:
    data, *scales = op.operands
    _need_unpadded(b, op, "its blocks", data.shape if scales else data.shape[-1:])
    return same_op(b, op, [b.padded(x) for x in op.operands], (*b.padded(data).shape[:-1], shape[-1]))


def conv(b: Padder, op: Op, shape: Shape) -> Value:
    """Zeros in the padding are what a convolution reads past the end."""
    true, weight, *_ = op.operands
    _need_unpadded(b, op, "its channels or its kernel", (true.shape[1], *weight.shape))
    x, *rest = [b.padded(operand) for operand in op.operands]
    x = b.masked(x, true.shape, 0, range(2, len(shape)))
    stride, padding, dilation, extra = (
        b.bucket.fixed(op.attrs[name]) for name in ("stride", "padding", "dilation", "output_padding")
    )
    sizes = []
    for d, (size, kernel) in enumerate(zip(x.shape[2:], rest[0].shape[2:], strict=True)):
        reach = dilation[d] * (kernel - 1) + 1 - 2 * padding[d]
        transposed = (size - 1) * stride[d] + reach + extra[d]
        sizes.append(transposed if op.attrs["transposed"] else (size - reach) // stride[d] + 1)
    return same_op(b, op, [x, *rest], (x.shape[0], shape[1], *sizes))


def attention(b: Padder, op: Op, shape: Shape) -> Value:
    """Padded keys are hidden. They and their values are zeroed too, because a mask does not stop NaN."""
    query, key, value, *masks = op.operands
    _need_unpadded(b, op, "its heads", (size for x in (query, key, value) for size in x.shape[1::2]))
    length, bucket = key.shape[2], b.bucket
    keys = min(bucket.capacity(length), bucket.capacity(value.shape[2]))
    q = b.padded(query, (*shape[:3], bucket.capacity(query.shape[3])))
    k, v = (
        b.masked(
            b.padded(x, (shape[0], bucket.capacity(x.shape[1]), keys, bucket.capacity(x.shape[3]))), x.shape, 0, [2]
        )
        for x in (key, value)
    )
    scores = (*shape[:3], keys)
    mask = _lean(b, b.padded(masks[0]), scores) if masks else None
    # Under `causal`, a true query sees no key past its own index.
    if bucket.is_padded(length) and not (op.attrs["causal"] and bucket.fact(f"({query.shape[2]}) <= ({length})")):
        real = b.inside(scores, (1, 1, 1, length), [3])
        assert real is not None
        mask = real if mask is None else b.where(real, mask, False if mask.dtype is torch.bool else -math.inf)
    return same_op(b, op, [q, k, v] if mask is None else [q, k, v, b.broadcast(mask, scores)], shape)


def _lean(b: Padder, mask: Value, shape: Shape) -> Value:
    """A mask for scores of this shape, not yet repeated for each head."""
    mask = inner.operands[0] if (inner := b.producer(mask, "broadcast")) else mask
    return b.fit(mask, [1 if old == 1 else new for old, new in zip(mask.shape, shape, strict=True)])
