"""Rules for arithmetic, comparisons and logic."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from accelshim.compiler.lowering.registry import Context, Decline, rule
from accelshim.compiler.program import Value
from accelshim.compiler.program.ops import COMPARISONS

aten = torch.ops.aten
_ON_BOOL = {"add": "bitwise_or", "maximum": "bitwise_or", "mul": "bitwise_and", "minimum": "bitwise_and"}


def _unary(kind: str, b: Context, x: Value) -> Value:
    x = b.cast(x, b.dtype)
    exact = kind in ("floor", "ceil", "round", "trunc") or (kind in ("abs", "sign") and x.dtype == torch.bool)
    return x if exact and not x.dtype.is_floating_point else b.unary(kind, x)


def _binary(kind: str, b: Context, x: Any, y: Any) -> Value:
    return b.binary(_ON_BOOL.get(kind, kind) if b.dtype == torch.bool else kind, *b.operands(x, y))


def _compare(kind: str, b: Context, x: Any, y: Any) -> Value:
    examples = [b.example(0), b.example(1)]
    dtype = torch.result_type(*(item.node.pytype(1) if hasattr(item, "node") else item for item in examples))
    return b.binary(kind, b.stored(x, dtype), b.stored(y, dtype))


def _logical(kind: str, b: Context, x: Value, y: Value) -> Value:
    return b.binary(kind, b.cast(x, torch.bool), b.cast(y, torch.bool))


for _name in ("neg", "abs", "sign", "floor", "ceil", "round", "trunc", "bitwise_not", "relu", "silu", "sigmoid"):
    rule(getattr(aten, _name).default)(functools.partial(_unary, _name))
for _name in ("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf"):
    rule(getattr(aten, _name).default)(functools.partial(_unary, _name))
for _name in ("mul", "div", "remainder", "fmod", "bitwise_and", "bitwise_or", "bitwise_xor"):
    rule(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar)(functools.partial(_binary, _name))
for _name in ("maximum", "minimum", "floor_divide"):
    rule(getattr(aten, _name).default)(functools.partial(_binary, _name))
for _name in sorted(COMPARISONS):
    rule(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar)(functools.partial(_compare, _name))
for _name in ("and", "or", "xor"):
    rule(getattr(aten, f"logical_{_name}").default)(functools.partial(_logical, f"bitwise_{_name}"))
rule(aten.sgn.default)(functools.partial(_unary, "sign"))
rule(aten._neg_view.default)(functools.partial(_unary, "neg"))
rule(aten.pow.Tensor_Tensor, aten.pow.Scalar)(functools.partial(_binary, "pow"))
rule(aten.remainder.Scalar_Tensor)(functools.partial(_binary, "remainder"))


def _scaled(kind: str, b: Context, x: Any, y: Any, alpha: Any) -> Value:
    if isinstance(alpha, int | float) and alpha == 1:
        return _binary(kind, b, x, y)
    x, y, alpha = b.floats(x, y, alpha)
    if b.dtype == torch.bool:
        return b.binary("bitwise_or", x, b.binary("bitwise_and", y, alpha))
    return b.binary(kind, x, b.mul(y, alpha))


rule(aten.add.Tensor, aten.add.Scalar)(functools.partial(_scaled, "add"))
rule(aten.sub.Tensor, aten.sub.Scalar)(functools.partial(_scaled, "sub"))


@rule(aten.rsub.Tensor, aten.rsub.Scalar)
def _rsub(b: Context, x: Value, y: Any, alpha: Any) -> Value:
    return _scaled("sub", b, y, x, alpha)


@rule(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _div(b: Context, x: Any, y: Any, mode: str | None) -> Value:
    if mode != "trunc":
        return _binary("floor_divide" if mode else "div", b, x, y)
    x, y = b.operands(x, y)
    if b.dtype.is_floating_point:
        return b.unary("trunc", b.div(x, y))
    return b.binary("floor_divide", b.sub(x, b.binary("fmod", x, y)), y)


@rule(aten.pow.Tensor_Scalar)
def _pow(b: Context, x: Value, exponent: Any) -> Value:
    if not isinstance(exponent, int | float) or exponent not in (0, 1, 2, 3, 0.5, -0.5, -1, -2):
        return _binary("pow", b, x, exponent)
    if exponent == 0:
        return b.full(b.shape, 1, b.dtype)
    if b.dtype == torch.bool:
        return x
    (x,) = b.floats(x) if exponent in (3, -2) else b.operands(x)
    if abs(exponent) == 0.5:
        return b.unary("sqrt" if exponent > 0 else "rsqrt", x)
    power = functools.reduce(b.mul, [x] * int(abs(exponent)))
    return power if exponent > 0 else b.div(1, power)


def _shift(kind: str, b: Context, x: Value, bits: Any) -> Value:
    """How weights of a few bits are unpacked."""
    if not isinstance(bits, int) or bits < 0 or 1 << bits > torch.iinfo(b.device.narrowed(b.dtype)).max:
        raise Decline("it shifts by a varying or a very large count")
    return b.binary(kind, x, 1 << bits)


rule(aten.__lshift__.Scalar, aten.bitwise_left_shift.Tensor_Scalar)(functools.partial(_shift, "mul"))
rule(aten.__rshift__.Scalar, aten.bitwise_right_shift.Tensor_Scalar)(functools.partial(_shift, "floor_divide"))


@rule(aten.reciprocal.default)
def _reciprocal(b: Context, x: Value) -> Value:
    return b.div(*b.operands(1, x))


@rule(aten.log2.default)
def _log2(b: Context, x: Value) -> Value:
    return b.div(b.unary("log", *b.floats(x)), math.log(2))


@rule(aten.log10.default)
def _log10(b: Context, x: Value) -> Value:
    return b.div(b.unary("log", *b.floats(x)), math.log(10))


@rule(aten.exp2.default)
def _exp2(b: Context, x: Value) -> Value:
    return _binary("pow", b, 2, x)


@rule(aten.tan.default)
def _tan(b: Context, x: Value) -> Value:
    (x,) = b.floats(x)
    return b.div(b.unary("sin", x), b.unary("cos", x))


@rule(aten.cosh.default)
def _cosh(b: Context, x: Value) -> Value:
    root = b.unary("exp", b.mul(b.unary("abs", *b.floats(x)), 0.5))  # exp(|x|) itself would overflow too soon
    half = b.mul(b.mul(root, 0.5), root)
    return b.add(half, b.div(0.25, half))


@rule(aten.sinh.default)
def _sinh(b: Context, x: Value) -> Value:
    return b.mul(_cosh(b, x), b.unary("tanh", *b.floats(x)))


@rule(aten.fmax.default)
def _fmax(b: Context, x: Value, y: Value, kind: str = "maximum") -> Value:
    x, y = b.operands(x, y)
    return b.where(_isnan(b, x), y, b.where(_isnan(b, y), x, _binary(kind, b, x, y)))


rule(aten.fmin.default)(functools.partial(_fmax, kind="minimum"))


@rule(aten.addcmul.default)
def _addcmul(b: Context, x: Value, y: Value, z: Value, value: Any) -> Value:
    x, y, z, value = b.floats(x, y, z, value)
    return b.add(x, b.mul(b.mul(y, value), z))


@rule(aten.addcdiv.default)
def _addcdiv(b: Context, x: Value, y: Value, z: Value, value: Any) -> Value:
    x, y, z, value = b.floats(x, y, z, value)
    return b.add(x, b.div(b.mul(y, value), z))


@rule(aten.lerp.Scalar, aten.lerp.Tensor)
def _lerp(b: Context, start: Value, end: Value, weight: Any) -> Value:
    start, end, weight = b.floats(start, end, weight)
    near = b.binary("lt", b.unary("abs", weight), 0.5)  # from the nearer end, so that both ends are exact
    return b.add(b.where(near, start, end), b.mul(b.where(near, weight, b.sub(weight, 1)), b.sub(end, start)))


@rule(aten.clamp.default, aten.clamp.Tensor, aten.hardtanh.default)
def _clamp(b: Context, x: Value, low: Any, high: Any) -> Value:
    x = b.cast(x, b.dtype)
    for kind, bound in (("maximum", low), ("minimum", high)):
        if bound is not None:
            x = _binary(kind, b, x, b.stored(bound, b.dtype))
    return x


@rule(aten.clamp_min.default, aten.clamp_min.Tensor)
def _clamp_min(b: Context, x: Value, low: Any) -> Value:
    return _clamp(b, x, low, None)


@rule(aten.clamp_max.default, aten.clamp_max.Tensor)
def _clamp_max(b: Context, x: Value, high: Any) -> Value:
    return _clamp(b, x, None, high)


@rule(aten.where.self)
def _where(b: Context, condition: Value, x: Any, y: Any) -> Value:
    return b.where(b.cast(condition, torch.bool), b.stored(x, b.dtype), b.stored(y, b.dtype))


@rule(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def _masked_fill(b: Context, x: Value, mask: Value, value: Any) -> Value:
    return _where(b, mask, value, x)


@rule(aten.logical_not.default)
def _logical_not(b: Context, x: Value) -> Value:
    return b.unary("bitwise_not", b.cast(x, torch.bool))


@rule(aten.isnan.default)
def _isnan(b: Context, x: Value) -> Value:
    return b.binary("ne", x, x)


@rule(aten.isinf.default)
def _isinf(b: Context, x: Value) -> Value:
    return _equals(b, b.unary("abs", b.widen(x)) if x.dtype.is_floating_point else x, math.inf)


@rule(aten.isposinf.default)
def _isposinf(b: Context, x: Value) -> Value:
    return _equals(b, x, math.inf)


@rule(aten.isneginf.default)
def _isneginf(b: Context, x: Value) -> Value:
    return _equals(b, x, -math.inf)


def _equals(b: Context, x: Value, infinity: float) -> Value:
    return b.binary("eq", x, infinity) if x.dtype.is_floating_point else b.full(x.shape, False, torch.bool)
