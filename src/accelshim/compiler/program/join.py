"""Joins programs into one. What two of them compute alike from the same values is computed once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from accelshim.compiler.program.builder import Builder
from accelshim.compiler.program.ir import Op, Output, Program, Value

# Given an op and its operands in the joined program: its results there, or None to copy the op as it is.
Replace = Callable[[Op, list[Value]], Sequence[Value] | None]


class Joint:
    """A program under construction, to which others are added whole. Their sizes must be numbers."""

    def __init__(self) -> None:
        self.builder = Builder()
        self.updates: dict[Value, Value] = {}

    def add(
        self, program: Program, operands: Sequence[Value | None], where: str = "", replace: Replace | None = None
    ) -> list[Output]:
        """Returns its outputs. Each operand that is None becomes a new input.

        `where`, if given, replaces the first part of each op's module path, which is the name of the traced module.
        """
        builder, values = self.builder, {}
        for item, operand in zip(program.inputs, operands, strict=True):
            values[item.value.id] = operand or builder.input(item.value.dtype, item.value.shape, *item[1:])
        for op in program.ops:
            given = [values[operand.id] for operand in op.operands]
            if replace is None or (results := replace(op, given)) is None:
                inner = op.origin.module.split(".")[1:]
                builder.origin = op.origin._replace(module=".".join([where, *inner])) if where else op.origin
                if op.kind == "call":
                    results = builder.append(op.kind, given, op.attrs, [result[1:] for result in op.results])
                else:
                    results = [builder.emit(op.kind, given, *op.results[0][1:], **op.attrs)]
            values.update(zip((result.id for result in op.results), results, strict=True))
        self.updates.update((values[target.id], values[value.id]) for target, value in program.updates)
        return [Output(values[value.id], strides) for value, strides in program.outputs]
