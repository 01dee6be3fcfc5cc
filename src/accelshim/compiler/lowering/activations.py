"""Rules for activations that take settings or several steps."""

from __future__ import annotations

from typing import Any

import torch

from accelshim.compiler.lowering.registry import Context, rule
from accelshim.compiler.program import Value

aten = torch.ops.aten


@rule(aten.gelu.default)
def _gelu(b: Context, x: Value, approximate: str) -> Value:
    return b.unary("gelu_tanh" if approximate == "tanh" else "gelu", x)


@rule(aten.leaky_relu.default, aten._prelu_kernel.default)
def _leaky_relu(b: Context, x: Value, slope: Any) -> Value:
    x, slope = b.operands(x, slope)
    return b.where(b.binary("gt", x, 0), x, b.mul(x, slope))


@rule(aten.elu.default)
def _elu(b: Context, x: Value, alpha: Any, scale: Any, input_scale: Any) -> Value:
    x, alpha, scale, input_scale = b.floats(x, alpha, scale, input_scale)
    return b.mul(b.where(b.binary("gt", x, 0), x, b.mul(b.unary("expm1", b.mul(x, input_scale)), alpha)), scale)


@rule(aten.threshold.default)
def _threshold(b: Context, x: Value, threshold: Any, value: Any) -> Value:
    return b.where(b.binary("le", *b.floats(x, threshold)), b.stored(value, b.dtype), x)


@rule(aten.hardsigmoid.default)
def _hardsigmoid(b: Context, x: Value) -> Value:
    return b.div(b.binary("minimum", b.unary("relu", b.add(b.widen(x), 3)), 6), 6)


@rule(aten.hardswish.default)
def _hardswish(b: Context, x: Value) -> Value:
    return b.mul(b.widen(x), _hardsigmoid(b, x))


@rule(aten.softplus.default)
def _softplus(b: Context, x: Value, beta: Any, threshold: Any) -> Value:
    x, beta, threshold = b.floats(x, beta, threshold)
    scaled = b.mul(x, beta)
    return b.where(b.binary("gt", scaled, threshold), x, b.div(b.unary("log1p", b.unary("exp", scaled)), beta))


@rule(aten.mish.default)
def _mish(b: Context, x: Value) -> Value:
    x = b.widen(x)
    return b.mul(x, b.unary("tanh", b.unary("log1p", b.unary("exp", x))))


@rule(aten.glu.default)
def _glu(b: Context, x: Value, dim: int) -> Value:
    half = b.shape[dim]
    value, gate = (b.widen(b.slice(x, dim, start, half)) for start in (0, half))
    return b.mul(value, b.unary("sigmoid", gate))
