"""Rules for ops that make a tensor, or copy one."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import unset_fake_temporarily

from accelshim.compiler.lowering.complex_numbers import Complex, split
from accelshim.compiler.lowering.registry import Context, rule
from accelshim.compiler.program import Value

aten = torch.ops.aten
_FLOAT8 = torch.float8_e4m3fn
# It has no infinity. Too large a number becomes NaN or the largest one, depending on the release of torch.
_FLOAT8_OVERFLOW = torch.tensor(1e4, device="cpu").to(_FLOAT8).item()


def literal(b: Context, tensor: torch.Tensor) -> Value | Complex:
    """A tensor that is part of the graph, such as the result of `torch.tensor([1, 2])`."""
    with unset_fake_temporarily():
        real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        values = tuple(real.reshape(-1).tolist())
    if len(values) <= 1:
        return b.full(real.shape, values[0] if values else 0, real.dtype)
    value = b.emit("literal", (), real.dtype, real.shape, values=values)
    return split(b, value) if tensor.is_complex() else value


def _filled(b: Context, value: Any) -> Value:
    return b.broadcast(b.stored(value, b.dtype), b.shape)


@rule(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default, aten.zero.default)
@rule(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)
@rule(aten.empty_strided.default, aten.new_empty_strided.default, aten.empty_permuted.default)
def _zeros(b: Context, *args: Any) -> Value:
    return _filled(b, 0)


@rule(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def _ones(b: Context, *args: Any) -> Value:
    return _filled(b, 1)


@rule(aten.full.default, aten.full_like.default, aten.fill.Scalar, aten.fill.Tensor)
def _full(b: Context, like: Any, value: Any, *options: Any) -> Value:
    return _filled(b, value)


@rule(aten.new_full.default)
def _new_full(b: Context, like: Value, size: Any, value: Any, *options: Any) -> Value:
    return _filled(b, value)


@rule(aten.scalar_tensor.default)
def _scalar_tensor(b: Context, value: Any, *options: Any) -> Value:
    return _filled(b, value)


@rule(aten.arange.default)
def _arange(b: Context, end: Any, *options: Any) -> Value:
    return b.iota(b.shape[0], torch.int32 if b.dtype == torch.int32 else torch.int64)


@rule(aten.arange.start)
def _arange_from(b: Context, start: Any, end: Any, *options: Any) -> Value:
    return _arange_by(b, start, end, 1)


@rule(aten.arange.start_step)
def _arange_by(b: Context, start: Any, end: Any, step: Any, *options: Any) -> Value:
    steps = _arange(b, end)
    if b.dtype.is_floating_point and not all(isinstance(x, int | torch.SymInt) for x in (start, step)):
        steps = b.cast(steps, b.device.narrowed(torch.float64))  # as eager does
    steps = b.mul(steps, b.operand(step, steps.dtype))
    return steps if type(start) is int and start == 0 else b.add(steps, b.operand(start, steps.dtype))


@rule(aten._to_copy.default, aten.clone.default, aten.lift_fresh_copy.default, aten.alias.default, aten.detach.default)
def _same(b: Context, x: Value, *options: Any) -> Value:
    if x.dtype is _FLOAT8 and b.dtype.itemsize > 1:
        narrow = reshape.operands[0] if (reshape := b.producer(x, "reshape")) else x
        if cast := b.producer(narrow, "cast"):
            x = b.reshape(_round_to_float8(b, cast.operands[0]), x.shape)
    return b.cast(x, b.dtype)


def _round_to_float8(b: Context, x: Value) -> Value:
    """A cast to float8 and back, as quantized activations make, in float32 alone. Not every target has float8."""
    x, info = b.cast(b.round_off(x), torch.float32), torch.finfo(_FLOAT8)
    size, power = b.unary("abs", x), b.full(x.shape, info.tiny, x.dtype)
    for factor in (256.0, 16.0, 4.0, 2.0):  # a binary search for the power of two at or below `size`
        larger = b.mul(power, factor)
        power = b.where(b.binary("ge", size, larger), larger, power)
    spacing = b.mul(power, info.eps)
    nearest = b.mul(b.unary("round", b.div(x, spacing)), spacing)
    overflows = b.binary("gt", b.unary("abs", nearest), info.max)
    return b.where(overflows, b.mul(b.unary("sign", x), _FLOAT8_OVERFLOW), nearest)


@rule(aten.copy.default)
def _copy(b: Context, x: Value, source: Value, non_blocking: bool) -> Value:
    rank = min(len(source.shape), len(b.shape))
    return b.broadcast(b.reshape(b.cast(source, b.dtype), source.shape[len(source.shape) - rank :]), b.shape)
