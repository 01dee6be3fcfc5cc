"""A program as StableHLO text, written through `jax.lax`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from accelshim.base.errors import CompileError
from accelshim.compiler.program import Op, Program, Value
from accelshim.compiler.program.builder import Builder
from accelshim.compiler.program.composites import SPELLINGS
from accelshim.compiler.program.ops import COMPARISONS, COMPOSITES
from accelshim.compiler.program.sizes import inverse_permutation
from accelshim.compiler.targets.stablehlo.ops import ARITHMETIC, MOVES, key
from accelshim.compiler.targets.stablehlo.pieces import is_checked, memory_order
from accelshim.compiler.targets.stablehlo.runtime import numpy_dtype
from accelshim.devices.record import Device


def module(program: Program, device: Device) -> str:
    """The module for a program without calls or updates. See `pieces` for its argument layouts and its last result."""
    orders = [memory_order(item.strides) for item in program.inputs]

    def main(*arguments: Any) -> list[Any]:
        writer = _Writer(device)
        arrays = [lax.transpose(x, inverse_permutation(order)) for x, order in zip(arguments, orders, strict=True)]
        results = writer.run(program, arrays)
        return [
            *(lax.transpose(x, memory_order(item.strides)) for x, item in zip(results, program.outputs, strict=True)),
            writer.failed,
        ]

    types = [
        jax.ShapeDtypeStruct([item.value.shape[dim] for dim in order], numpy_dtype(device.narrowed(item.value.dtype)))
        for item, order in zip(program.inputs, orders, strict=True)
    ]
    with contextlib.ExitStack() as settings:  # for this thread only, and whatever the user has chosen for their own jax
        settings.enter_context(jax.enable_x64(device.int64 or device.float64))
        settings.enter_context(jax.numpy_dtype_promotion("standard"))
        settings.enter_context(jax.numpy_rank_promotion("allow"))
        settings.enter_context(jax.disable_jit(False))
        return jax.jit(main, keep_unused=True).trace(*types).lower(lowering_platforms=("cpu",)).as_text()


class _Writer:
    """A half-precision value stays in float32 from one arithmetic op to the next."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.failed = np.int32(-1)

    def run(self, program: Program, arguments: Sequence[Any]) -> list[Any]:
        arrays = {item.value.id: array for item, array in zip(program.inputs, arguments, strict=True)}
        for number, op in enumerate(program.ops):
            operands = [arrays[operand.id] for operand in op.operands]
            if is_checked(op):
                self.failed = jnp.where((self.failed < 0) & _fails(op, operands), np.int32(number), self.failed)
            arrays[op.results[0].id] = self._op(op, operands)
        return [self._stored(arrays[value.id], value) for value, _ in program.outputs]

    def _op(self, op: Op, operands: list[Any]) -> Any:
        (result,) = op.results
        dtype = numpy_dtype(self._device.narrowed(result.dtype))
        if 0 in result.shape:
            return jnp.zeros(result.shape, dtype)
        if op.kind in ("constant", "literal"):
            return self._numbers(op.attrs["value" if op.kind == "constant" else "values"], dtype, result.shape)
        if op.kind == "iota":
            return lax.iota(dtype, result.shape[0])
        if op.kind in COMPOSITES:
            return self._composite(op, operands)
        if op.kind in COMPARISONS or op.kind in ("cast", "argsort") or (op.kind in MOVES and len(operands) > 1):
            operands = list(map(self._stored, operands, op.operands))
        if op.kind == "cast":
            return lax.convert_element_type(operands[0], dtype)
        if op.kind in MOVES:
            return MOVES[op.kind](result.shape, *operands, **op.attrs)
        array = ARITHMETIC[op.kind](*(x.astype(_wide(x.dtype)) for x in operands), **op.attrs)
        return array.astype(_wide(dtype))

    def _composite(self, op: Op, operands: list[Any]) -> Any:
        b = Builder()
        inputs = [b.input(operand.dtype, operand.shape) for operand in op.operands]
        spelt = b.finish([SPELLINGS[op.kind](b, *inputs, **op.attrs)])
        multiple = self._device.flash_attention_multiple
        if op.kind != "attention" or not multiple or op.operands[0].shape[2] % multiple:
            return self.run(spelt, operands)[0]

        def attention(*arrays: Any, **attributes: Any) -> Any:
            return self._stored(self.run(spelt, arrays)[0], op.results[0])

        whole = lax.composite(attention, "accelshim.attention")
        return whole(*map(self._stored, operands, op.operands), scale=op.attrs["scale"], causal=op.attrs["causal"])

    def _stored(self, array: Any, value: Value) -> Any:
        return lax.convert_element_type(array, numpy_dtype(self._device.narrowed(value.dtype)))

    def _numbers(self, numbers: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
        exact = np.array(numbers).reshape(shape)
        with np.errstate(over="ignore"):
            array = exact.astype(_wide(dtype))
        if dtype == np.int32 and not self._device.int64 and (array != exact).any():
            raise CompileError(f"The constant {numbers} does not fit the int32 that {self._device.name} computes in.")
        return jnp.asarray(array)


def _wide(dtype: Any) -> Any:
    return np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def _fails(op: Op, operands: list[Any]) -> Any:
    """XLA neither traps nor reports: it clamps an index, and makes up a quotient."""
    if not op.kind.startswith("index"):
        return jnp.any(operands[1] == 0) if math.prod(op.results[0].shape) else False
    x, axis = operands[0], op.attrs["axis"]
    indices = key(x, operands[1 if op.kind == "index" else 2 :], axis, op.attrs["wrap"])[axis:]
    outside = [jnp.any((index < 0) | (index >= size)) for index, size in zip(indices, x.shape[axis:], strict=False)]
    return jnp.any(jnp.stack(outside))
