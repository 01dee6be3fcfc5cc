"""Rules for reductions, softmax and normalization."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from accelshim.compiler.lowering.registry import Context, rule
from accelshim.compiler.program import Value
from accelshim.compiler.program.sizes import same

aten = torch.ops.aten


def _dims(x: Value, dims: Any) -> list[int]:
    """The dimensions that a `dim` argument means. None and an empty list both mean all."""
    if not x.shape:
        return []
    return [dims] if isinstance(dims, int) else list(dims) if isinstance(dims, list | tuple) and dims else _all(x)


def _all(x: Value) -> list[int]:
    return list(range(len(x.shape)))


def _reduce(how: str, b: Context, x: Value, dims: Any = None, *options: Any) -> Value:
    x = b.cast(x, b.dtype)
    if x.dtype == torch.bool and how in ("sum", "prod"):
        return _logical("max" if how == "sum" else "min", b, x, _dims(x, dims))
    return b.reshape(b.reduce(how, x, _dims(x, dims)), b.shape)


def _logical(how: str, b: Context, x: Value, dims: Any = None, keepdim: bool = False) -> Value:
    dims = [] if dims == [] else _dims(x, dims)  # these, unlike the others, reduce nothing for an empty list
    if any(same(x.shape[dim], 0) for dim in dims):
        return b.full(b.shape, how == "min", b.dtype)
    return b.reshape(b.reduce(how, b.cast(x, torch.bool), dims), b.shape)


def _position(how: str, b: Context, x: Value, dim: int | None, keepdim: bool) -> Value:
    if dim is None:
        x, dim = b.reshape(x, [math.prod(x.shape)]), 0
    return b.reshape(b.reduce(f"arg{how}", b.cast(x, torch.uint8) if x.dtype == torch.bool else x, [dim]), b.shape)


def _extreme(how: str, b: Context, x: Value, dim: int, keepdim: bool) -> list[Value]:
    return [_reduce(how, b, x, dim), _position(how, b, x, dim, keepdim)]


rule(aten.sum.default, aten.sum.dim_IntList)(functools.partial(_reduce, "sum"))
rule(aten.prod.default, aten.prod.dim_int)(functools.partial(_reduce, "prod"))
rule(aten.any.default, aten.any.dim, aten.any.dims)(functools.partial(_logical, "max"))
rule(aten.all.default, aten.all.dim, aten.all.dims)(functools.partial(_logical, "min"))
for _how in ("max", "min"):
    rule(getattr(aten, _how).default, getattr(aten, f"a{_how}").default)(functools.partial(_reduce, _how))
    rule(getattr(aten, f"arg{_how}").default)(functools.partial(_position, _how))
    rule(getattr(aten, _how).dim)(functools.partial(_extreme, _how))


@rule(aten.mean.default, aten.mean.dim)
def _mean(b: Context, x: Value, dims: Any, *options: Any) -> Value:
    (x,) = b.floats(x)
    return b.reshape(b.mean(x, _dims(x, dims)), b.shape)


@rule(aten.var_mean.correction)
def _var_mean(b: Context, x: Value, dims: Any, correction: Any, keepdim: bool) -> list[Value]:
    x, dims = b.widen(x), _dims(x, dims)
    mean = b.mean(x, dims)
    deviation = b.sub(x, mean)
    freedom = torch.sym_max(math.prod(x.shape[dim] for dim in dims) - (1 if correction is None else correction), 0)
    variance = b.div(b.reduce("sum", b.mul(deviation, deviation), dims), b.operand(freedom, x.dtype))
    return [b.reshape(variance, b.shape), b.reshape(mean, b.shape)]


@rule(aten.std_mean.correction)
def _std_mean(b: Context, *args: Any) -> list[Value]:
    variance, mean = _var_mean(b, *args)
    return [b.unary("sqrt", variance), mean]


rule(aten.var.correction)(lambda b, *args: _var_mean(b, *args)[0])
rule(aten.std.correction)(lambda b, *args: _std_mean(b, *args)[0])


@rule(aten.linalg_vector_norm.default, aten.norm.ScalarOpt_dim)
def _vector_norm(b: Context, x: Value, order: Any, dims: Any, *options: Any) -> Value:
    (x,), dims, order = b.floats(x), _dims(x, dims), 2.0 if order is None else float(order)
    if order == 2:
        norm = b.unary("sqrt", b.reduce("sum", b.mul(x, x), dims))
    elif order == 0:
        norm = b.reduce("sum", b.cast(b.binary("ne", x, 0), x.dtype), dims)
    elif math.isinf(order):
        norm = b.reduce("max" if order > 0 else "min", b.unary("abs", x), dims)
    elif order == 1:
        norm = b.reduce("sum", b.unary("abs", x), dims)
    else:
        norm = b.binary("pow", b.reduce("sum", b.binary("pow", b.unary("abs", x), order), dims), 1 / order)
    return b.reshape(norm, b.shape)


@rule(aten.cumsum.default)
def _cumsum(b: Context, x: Value, dim: int, dtype: Any) -> Value:
    x = b.cast(x, b.dtype)
    return b.emit("cumsum", (x,), x.dtype, x.shape, dim=dim % len(x.shape)) if x.shape else x


@rule(aten._softmax.default)
def _softmax(b: Context, x: Value, dim: int, *options: Any) -> Value:
    x = b.reshape(b.cast(x, b.dtype), x.shape or [1])
    return b.reshape(b.emit("softmax", (x,), x.dtype, x.shape, dim=dim % len(x.shape)), b.shape)


@rule(aten._safe_softmax.default)
def _safe_softmax(b: Context, x: Value, dim: int, dtype: Any) -> Value:
    blind = b.binary("eq", b.reduce("max", b.cast(x, b.dtype), [dim]), -math.inf)
    return b.where(blind, 0, _softmax(b, x, dim))


@rule(aten._log_softmax.default)
def _log_softmax(b: Context, x: Value, dim: int, half_to_float: bool) -> Value:
    (x,) = b.floats(x)
    shifted = b.sub(x, b.reduce("max", x, [dim]))
    return b.sub(shifted, b.unary("log", b.reduce("sum", b.unary("exp", shifted), [dim])))


def _normalize(
    b: Context, kind: str, x: Value, count: int, weight: Value | None, bias: Value | None, eps: Any
) -> Value:
    """Over the last `count` dimensions."""
    if any(item is not None and item.dtype != x.dtype for item in (weight, bias)):
        x = b.widen(x)
    rows = b.reshape(x, (*x.shape[:-count], math.prod(x.shape[-count:])))
    x = b.reshape(b.emit(kind, (rows,), rows.dtype, rows.shape, eps=float(eps)), x.shape)
    x = x if weight is None else b.mul(x, b.cast(weight, x.dtype))
    return x if bias is None else b.add(x, b.cast(bias, x.dtype))


@rule(aten.layer_norm.default)
def _layer_norm(b: Context, x: Value, shape: Sequence[Any], weight: Any, bias: Any, eps: float, cudnn: bool) -> Value:
    return _normalize(b, "layer_norm", x, len(shape), weight, bias, eps)


@rule(aten.rms_norm.default)
def _rms_norm(b: Context, x: Value, shape: Sequence[Any], weight: Value | None, eps: float | None) -> Value:
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    return _normalize(b, "rms_norm", x, len(shape), weight, None, eps)


@rule(aten.group_norm.default)
def _group_norm(b: Context, x: Value, groups: int, weight: Any, bias: Any, eps: float, cudnn: bool) -> Value:
    if any(item is not None and item.dtype != x.dtype for item in (weight, bias)):
        x = b.widen(x)
    affine = [
        b.full(x.shape[1:2], neutral, x.dtype) if item is None else b.cast(item, x.dtype)
        for item, neutral in ((weight, 1), (bias, 0))
    ]
    return b.emit("group_norm", (x, *affine), x.dtype, x.shape, groups=groups, eps=float(eps))
