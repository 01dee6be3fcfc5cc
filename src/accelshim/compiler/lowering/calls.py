"""An op that stays a torch operator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.node import map_arg

from accelshim._torch_private import aten as private
from accelshim.base.errors import CompileError
from accelshim.base.tensors import tensors_in
from accelshim.compiler.aten.operators import written
from accelshim.compiler.lowering.complex_numbers import Complex, join, real_view, split
from accelshim.compiler.lowering.registry import Context
from accelshim.compiler.program import Value
from accelshim.compiler.program.sizes import dense_strides, hint, same


def call(b: Context, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], role: str, reason: str) -> Any:
    """Add a `call` for the node being lowered, and return its results in the form that the node has them."""
    if op.overloadpacket.__name__.startswith("as_strided") or (written(op) and b.node.target is op):
        raise CompileError(f"{op}{b.origin.at} cannot be compiled: it depends on how memory is laid out.")
    operands: list[Value] = []
    lists: dict[str, list[int]] = {"contiguous": [], "complex": []}

    def encode(item: Any, fake: Any) -> Any:
        if isinstance(item, Value | Complex):
            number = len(operands)
            operands.append(join(b, item))
            lists["complex"] += [number] * fake.is_complex()
            lists["contiguous"] += [number] * _row_major(fake)
            return ("%", number)
        return tuple(map(encode, item, fake)) if isinstance(item, tuple | list) else item

    fake_args, fake_kwargs = map_arg((b.node.args, b.node.kwargs), lambda node: node.meta["val"])
    encoded = encode(args, fake_args)
    named = {name: encode(item, fake_kwargs[name]) for name, item in kwargs.items()}
    mutates = tuple(number for name in written(op) for number in _numbers(named.get(name)))
    attrs: dict[str, Any] = {name: tuple(numbers) for name, numbers in lists.items()}
    attrs |= {"args": encoded, "kwargs": tuple(sorted(named.items())), "mutates": mutates}
    fake = b.node.meta.get("val")
    attrs["orders"] = tuple(_order(*real_view(tensor)[1:]) for tensor in tensors_in(fake))
    types = [real_view(tensor)[:2] for tensor in tensors_in(fake)]
    results = iter(b.append("call", operands, {"op": str(op), "role": role, "reason": reason, **attrs}, types))

    def decode(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return split(b, next(results)) if item.is_complex() else next(results)
        return list(map(decode, item)) if isinstance(item, tuple | list) else item

    return decode(fake)


def _row_major(fake: private.FakeTensor) -> bool:
    strides = zip(fake.shape, fake.stride(), dense_strides(fake.shape), strict=True)
    return all(same(size, 1) or same(has, wanted) for size, has, wanted in strides)


def _order(shape: Sequence[Any], strides: Sequence[Any]) -> tuple[int, ...]:
    """The dimensions as they are expected to lie in memory, outermost first."""
    return tuple(sorted(range(len(shape)), key=lambda dim: -(hint(strides[dim]) or 0)))


def _numbers(encoded: Any) -> list[int]:
    if not encoded:
        return []
    return [encoded[1]] if encoded[0] == "%" else [number for item in encoded for number in _numbers(item)]
