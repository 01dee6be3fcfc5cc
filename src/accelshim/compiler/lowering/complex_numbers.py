"""Complex tensors, as a real and an imaginary value. No target sees a complex dtype."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from accelshim.compiler.lowering.registry import RULES, Context, Decline, rule
from accelshim.compiler.program import Value

aten = torch.ops.aten
COMPLEX_RULES: dict[Any, Callable[..., Any]] = {}

# The real rule of each of these does the right thing to either part. The numbers are the arguments that have parts.
PARTWISE: dict[Any, tuple[int, ...]] = {
    **dict.fromkeys((aten.view, aten._unsafe_view, aten.reshape, aten.squeeze, aten.unsqueeze, aten.expand), (0,)),
    **dict.fromkeys((aten.permute, aten.transpose, aten.t, aten.slice, aten.select, aten.flip, aten.roll), (0,)),
    **dict.fromkeys((aten.split, aten.split_with_sizes, aten.unbind, aten.cat, aten.stack, aten.repeat), (0,)),
    **dict.fromkeys((aten.alias, aten.clone, aten.lift_fresh_copy, aten.neg, aten._neg_view, aten.sum), (0,)),
    **dict.fromkeys((aten.index, aten.index_select, aten.gather, aten.embedding, aten.mean), (0,)),
    **dict.fromkeys((aten.slice_scatter, aten.select_scatter, aten.add, aten.sub), (0, 1)),
    **dict.fromkeys((aten.zeros, aten.zeros_like, aten.new_zeros, aten.empty, aten.empty_like, aten.new_empty), ()),
    **{aten.where: (1, 2), aten.index_put: (0, 2), aten.index_copy: (0, 3), aten.full: (1,)},
}


@dataclasses.dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value


def real_view(fake: torch.Tensor) -> tuple[torch.dtype, tuple[Any, ...], tuple[Any, ...]]:
    """The dtype, shape and strides of a tensor; of its `view_as_real`, if it is complex."""
    if fake.is_complex():
        return fake.dtype.to_real(), (*fake.shape, 2), (*(2 * stride for stride in fake.stride()), 1)
    return fake.dtype, tuple(fake.shape), fake.stride()


@rule(aten.view_as_complex.default, table=COMPLEX_RULES)
def split(b: Context, pairs: Value) -> Complex:
    return Complex(*(b.reshape(b.slice(pairs, -1, part, 1), pairs.shape[:-1]) for part in (0, 1)))


@rule(aten.view_as_real.default, table=COMPLEX_RULES)
def join(b: Context, x: Value | Complex) -> Value:
    """The pairs of a complex value. A real one is returned as it is."""
    if isinstance(x, Value):
        return x
    real, imag = (b.reshape(part, (*part.shape, 1)) for part in (x.real, x.imag))
    if (cut := b.producer(real, "slice")) and cut.operands[0].shape[-1] == 2 and split(b, cut.operands[0]) == x:
        return cut.operands[0]
    return b.cat([real, imag], -1)


def lower_complex(b: Context, op: Any, args: list[Any]) -> Any:
    """Lower an op that takes or gives a complex tensor."""
    if op in COMPLEX_RULES:
        return COMPLEX_RULES[op](b, *args)
    positions = PARTWISE.get(op.overloadpacket) if op in RULES and op is not aten.view.dtype else None
    others = [item for position, item in enumerate(args) if position not in (positions or ())]
    if positions is None or not b.dtype.is_complex or any(isinstance(item, complex) for item in others):
        raise Decline("it has no lowering for complex numbers")
    b.dtype = b.dtype.to_real()
    real, imag = (
        RULES[op](b, *(_part(b, item, name) if position in positions else item for position, item in enumerate(args)))
        for name in ("real", "imag")
    )
    return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)


def _part(b: Context, item: Any, name: str) -> Any:
    if isinstance(item, list):
        return [_part(b, element, name) for element in item]
    if isinstance(item, Complex | complex):
        return getattr(item, name)
    if name == "real":
        return item
    return b.full(item.shape, 0, item.dtype) if isinstance(item, Value) else 0


def _parts(b: Context, item: Any) -> list[Value]:
    return [b.operand(_part(b, item, name), b.dtype.to_real()) for name in ("real", "imag")]


@rule(aten.complex.default, table=COMPLEX_RULES)
def _complex(b: Context, real: Value, imag: Value) -> Complex:
    return Complex(b.broadcast(real, b.shape), b.broadcast(imag, b.shape))


@rule(aten.polar.default, table=COMPLEX_RULES)
def _polar(b: Context, length: Value, angle: Value) -> Complex:
    return Complex(b.mul(length, b.unary("cos", angle)), b.mul(length, b.unary("sin", angle)))


@rule(aten.exp.default, table=COMPLEX_RULES)
def _exp(b: Context, x: Complex) -> Complex:
    return _polar(b, b.unary("exp", x.real), x.imag)


@rule(aten._conj.default, aten._conj_physical.default, table=COMPLEX_RULES)
def _conjugate(b: Context, x: Complex) -> Complex:
    return Complex(x.real, b.unary("neg", x.imag))


@rule(aten.mul.Tensor, aten.mul.Scalar, table=COMPLEX_RULES)
def _mul(b: Context, x: Any, y: Any) -> Complex:
    (p, q), (r, s) = _parts(b, x), _parts(b, y)
    return Complex(b.sub(b.mul(p, r), b.mul(q, s)), b.add(b.mul(p, s), b.mul(q, r)))


@rule(aten.div.Tensor, table=COMPLEX_RULES)
def _div(b: Context, x: Any, y: Any) -> Complex:
    if isinstance(y, Complex | complex):
        raise Decline("it divides by a complex number")
    return Complex(*(b.div(part, b.operand(y, part.dtype)) for part in _parts(b, x)))


@rule(aten._to_copy.default, table=COMPLEX_RULES)
def _convert(b: Context, x: Any, *options: Any) -> Complex | Value:
    if b.dtype == torch.bool:
        return b.binary("bitwise_or", b.cast(x.real, torch.bool), b.cast(x.imag, torch.bool))
    return Complex(*_parts(b, x)) if b.dtype.is_complex else x.real


@rule(aten.copy.default, table=COMPLEX_RULES)
def _copy(b: Context, x: Any, source: Any, non_blocking: bool) -> Complex | Value:
    new = _convert(b, source)
    return _complex(b, new.real, new.imag) if isinstance(new, Complex) else b.broadcast(new, b.shape)


@rule(aten.ones.default, aten.ones_like.default, aten.new_ones.default, table=COMPLEX_RULES)
def _ones(b: Context, *args: Any) -> Complex | Value:
    return _complex(b, *_parts(b, 1)) if b.dtype.is_complex else b.full(b.shape, 1, b.dtype)
