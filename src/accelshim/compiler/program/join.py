"""Joins programs into one. What two of them compute alike from the same values is computed once."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from accelshim.compiler.program.builder import Builder
from accelshim.compiler.program.expression import evaluate
from accelshim.compiler.program.ir import Input, Op, Output, Program, Sym, Value

# Given an op and its operands in the joined program: its results there, or None to copy the op as it is.
Replace = Callable[[Op, list[Value]], Sequence[Value] | None]
_SYMBOL = re.compile(r"\bs\d+\b")


class Joint:
    """A program under construction, to which others are added whole. They share their symbols."""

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


def substituted(item: Any, sizes: Mapping[str, Sym | int]) -> Any:
    """A program, or a part of one, with these sizes in the place of its symbols."""
    if isinstance(item, Sym):
        if item.expr in sizes:
            return sizes[item.expr]
        text = _SYMBOL.sub(lambda name: _operand(sizes[name[0]]), item.expr)
        return Sym(text) if _SYMBOL.search(text) else evaluate(text, {})
    if isinstance(item, Program):
        parts = (item.inputs, item.ops, item.outputs, item.updates)
        return Program(*substituted(parts, sizes))
    if isinstance(item, Op):
        attrs = {name: substituted(value, sizes) for name, value in item.attrs.items()}
        operands, results = substituted((item.operands, item.results), sizes)
        return dataclasses.replace(item, operands=operands, attrs=attrs, results=results)
    if isinstance(item, Value | Input | Output):
        return type(item)(*(substituted(part, sizes) for part in item))
    return tuple(substituted(part, sizes) for part in item) if isinstance(item, tuple) else item


def _operand(size: Sym | int) -> str:
    return text if (text := repr(size)).isalnum() else f"({text})"
