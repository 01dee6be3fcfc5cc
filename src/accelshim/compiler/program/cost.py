"""How much arithmetic a program does."""

from __future__ import annotations

import math

from accelshim.compiler.program.ir import Op, Program


def arithmetic(program: Program) -> int:
    """The floating-point operations of a concrete program's matmuls, convolutions and attention.

    They are counted as torch's `FlopCounterMode` counts them: two for each multiply-add, masked or not.
    """
    return 2 * sum(map(_multiply_adds, program.ops))


def _multiply_adds(op: Op) -> int:
    if op.kind in ("matmul", "grouped_matmul"):
        return math.prod(op.results[0].shape) * op.operands[0].shape[-1]
    if op.kind == "conv":
        x, weight = op.operands[:2]
        return math.prod((x if op.attrs["transposed"] else op.results[0]).shape) * math.prod(weight.shape[1:])
    if op.kind == "attention":
        query, key, value = op.operands[:3]
        return math.prod(query.shape[:3]) * key.shape[2] * (query.shape[3] + value.shape[3])
    return 0
