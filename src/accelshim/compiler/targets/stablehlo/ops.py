"""The simple ops of a program in `jax.lax`, with torch's answers where XLA's differ."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

Shape = tuple[int, ...]


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _floor_divide(a: Any, b: Any) -> Any:
    return jnp.where(b == 0, a / b, jnp.floor_divide(a, b)) if _is_float(a) else jnp.floor_divide(a, b)


def _pow(a: Any, b: Any) -> Any:
    if _is_float(a):
        return jnp.power(a, b)
    return jnp.where((b < 0) & (jnp.abs(a) != 1), 0, jnp.power(a, jnp.abs(b)))


def _reduce(x: Any, how: str, dims: Shape) -> Any:
    if how.startswith("arg"):
        return lax.expand_dims(getattr(lax, how)(x, dims[0], np.int32), dims)
    return getattr(jnp, how)(x, dims, keepdims=True, **({"dtype": x.dtype} if how in ("sum", "prod") else {}))


def _matmul(a: Any, b: Any) -> Any:
    batch = tuple(range(b.ndim - 2))
    return lax.dot_general(a, b, (((a.ndim - 1,), (b.ndim - 2,)), (batch, batch)), lax.Precision.HIGHEST)


def _conv(x: Any, weight: Any, bias: Any = None, *, groups: int, transposed: bool, **sizes: Shape) -> Any:
    stride, dilation, ones = sizes["stride"], sizes["dilation"], (1,) * (x.ndim - 2)
    padding = [(count, count) for count in sizes["padding"]]
    if transposed:  # a plain convolution, with the kernel reversed, of the input spread out by the stride
        kernel = weight.shape[2:]
        weight = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], *kernel).swapaxes(1, 2)
        weight = lax.rev(weight.reshape(-1, weight.shape[2], *kernel), range(2, x.ndim))
        reach = [gap * (size - 1) - count for gap, size, count in zip(dilation, kernel, sizes["padding"], strict=True)]
        padding = [(count, count + extra) for count, extra in zip(reach, sizes["output_padding"], strict=True)]
    steps, spread = (ones, stride) if transposed else (stride, ones)
    result = lax.conv_general_dilated(
        x, weight, steps, padding, spread, dilation, feature_group_count=groups, precision=lax.Precision.HIGHEST
    )
    return result if bias is None else result + bias.reshape(-1, *ones)


def _span(dim: int, start: int, size: int, step: int) -> tuple[slice, ...]:
    return (*[slice(None)] * dim, slice(start, start + (size - 1) * step + 1, step))


def _update_slice(shape: Shape, x: Any, source: Any, dim: int, start: int, step: int) -> Any:
    if step == 1:
        return lax.dynamic_update_slice_in_dim(x, source, np.int32(start), dim)
    return x.at[_span(dim, start, source.shape[dim], step)].set(source)


def _pad(shape: Shape, x: Any, low: Shape, high: Shape, value: Any) -> Any:
    return lax.pad(x, np.array(value).astype(x.dtype), [(*counts, 0) for counts in zip(low, high, strict=True)])


def key(x: Any, indices: Sequence[Any], axis: int, wrap: bool) -> tuple[Any, ...]:
    """The subscript of `x` that an `index` op means."""
    if wrap:
        indices = [jnp.where(i < 0, i + size, i) for i, size in zip(indices, x.shape[axis:], strict=False)]
    return (*[slice(None)] * axis, *indices)


def _argsort(shape: Shape, x: Any, dim: int, descending: bool) -> Any:
    order = jnp.argsort(x, dim, descending=descending, stable=True)
    return lax.slice_in_dim(order, 0, shape[dim], axis=dim)


def _index(shape: Shape, x: Any, *indices: Any, axis: int, wrap: bool) -> Any:
    return x.at[key(x, indices, axis, wrap)].get(mode="clip") if x.size else jnp.zeros(shape, x.dtype)


def _index_put(shape: Shape, x: Any, values: Any, *indices: Any, axis: int, wrap: bool, accumulate: bool) -> Any:
    selected = x.at[key(x, indices, axis, wrap)]
    return ((selected.max if x.dtype == bool else selected.add) if accumulate else selected.set)(values, mode="drop")


# Functions of the operands, with half-precision ones in float32.
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in ("abs", "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh")},
    **{name: getattr(jnp, name) for name in ("floor", "ceil", "trunc", "remainder", "fmod", "maximum", "minimum")},
    **{name: getattr(jnp, name) for name in ("bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor", "where")},
    **{name: getattr(lax, name) for name in ("neg", "rsqrt", "erf", "add", "sub", "mul", "div")},
    **{name: getattr(lax, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
    "round": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "sigmoid": lax.logistic,
    "relu": lambda x: jnp.maximum(x, 0),
    "silu": lambda x: x * lax.logistic(x),
    "gelu": lambda x: 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + lax.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "floor_divide": _floor_divide,
    "pow": _pow,
    "reduce": _reduce,
    "cumsum": lambda x, dim: lax.cumsum(x, dim),
    "matmul": _matmul,
    "conv": _conv,
}

# Functions of the result's shape and the operands, which only move elements.
MOVES: dict[str, Callable[..., Any]] = {
    "reshape": lambda shape, x: lax.reshape(x, shape),
    "permute": lambda shape, x, dims: lax.transpose(x, dims),
    "broadcast": lambda shape, x: jnp.broadcast_to(x, shape),
    "slice": lambda shape, x, dim, start, step: x[_span(dim, start, shape[dim], step)],
    "flip": lambda shape, x, dims: lax.rev(x, dims),
    "cat": lambda shape, *parts, dim: lax.concatenate(parts, dim),
    "update_slice": _update_slice,
    "pad": _pad,
    "argsort": _argsort,
    "index": _index,
    "index_put": _index_put,
}
