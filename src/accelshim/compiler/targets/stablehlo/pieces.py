"""Cuts a program at its calls, which XLA cannot make."""

from __future__ import annotations

import itertools

from accelshim.compiler.program import Input, Op, Output, Program
from accelshim.compiler.program.sizes import dense_strides


def pieces(program: Program) -> list[Program | Op]:
    """Each call, and between them programs that take and give the values which cross. Values keep their ids."""
    layouts = {value.id: strides for value, strides in reversed(program.outputs)}
    layouts |= {item.value.id: item.strides for item in program.inputs}
    needed = {output.value.id for output in program.outputs} | {value.id for _, value in program.updates}
    found: list[Program | Op] = []
    for calls, group in itertools.groupby(reversed(program.ops), lambda op: op.kind == "call"):
        ops = tuple(group)[::-1]
        made = {result.id: result for op in ops for result in op.results}
        read = {operand.id: operand for op in ops for operand in op.operands if operand.id not in made}
        if calls:
            found += reversed(ops)
        else:
            inputs = tuple(Input(x, layouts.get(x.id) or dense_strides(x.shape)) for x in read.values())
            outputs = tuple(Output(x, layouts.get(n) or dense_strides(x.shape)) for n, x in made.items() if n in needed)
            found.append(Program(inputs, ops, outputs))
        needed.update(read)
    return found[::-1]


def memory_order(strides: tuple[int, ...]) -> list[int]:
    """The dimensions from outermost to innermost. XLA gets each tensor so permuted, and need not have a copy."""
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def is_checked(op: Op) -> bool:
    """Whether the op can fail on its data. A module's last result is the number of the first one that did, or -1."""
    divides = op.kind in ("floor_divide", "remainder", "fmod") and not op.results[0].dtype.is_floating_point
    return divides or op.kind in ("index", "index_put")
