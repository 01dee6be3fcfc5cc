"""Epilogue fusion: the elementwise ops that a matmul or a convolution applies to its result before storing it."""

from __future__ import annotations

import abc
import dataclasses

from accelshim.compiler.targets.native.declarations import CONSTANTS, Struct, pack
from accelshim.compiler.targets.native.ir.schedule import Deferred, Item, Producer, Schedule
from accelshim.compiler.targets.native.ir.steps import NativeStep
from accelshim.compiler.targets.native.ir.views import View

# Each op, and what the report calls it. Adding the same row to every row is a "bias".
_OPS = {"add": "residual", "mul": "gate", "scale": "scale"}
_OPS |= dict.fromkeys(("relu", "silu", "gelu", "gelu_tanh"), "activation")


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithEpilogue(Producer):
    """A kernel call that has yet to be scheduled. `label` and `fusions` grow with the epilogue's `ops`."""

    label: str
    flops: int
    fusions: tuple[str, ...] = ()
    ops: tuple[Struct, ...] = ()

    @abc.abstractmethod
    def matrix(self, view: View) -> Struct | None:
        """A view of the result's shape as an `as_matrix`, if it is one."""

    @abc.abstractmethod
    def call(self, epilogue: Struct) -> tuple[str, Struct]:
        """The kernel and its arguments."""

    def then(self, op: str, scalar: float = 0.0, operand: View | None = None) -> WithEpilogue | None:
        matrix = pack("as_matrix") if operand is None else self.matrix(operand)
        if matrix is None or len(self.ops) == CONSTANTS["AS_MAX_EPILOGUE_OPS"]:
            return None
        packed = pack("as_epilogue_op", kind=CONSTANTS[f"AS_{op.upper()}"], scalar=scalar, operand=matrix)
        fusion = "bias" if op == "add" and not matrix.fields["row_stride"] else _OPS[op]
        fusions = (*self.fusions, f"epilogue_{fusion}")
        return dataclasses.replace(self, label=f"{self.label} +{op}", fusions=fusions, ops=(*self.ops, packed))

    def write(self, schedule: Schedule, out: View) -> bool:
        if (matrix := self.matrix(out)) is None:
            return False
        kernel, args = self.call(pack("as_epilogue", out=matrix, count=len(self.ops), ops=self.ops))
        schedule.steps.append(NativeStep(kernel, args, [out.buffer], self.label, self.flops, list(self.fusions)))
        return True


def absorb(schedule: Schedule, op: str, operands: list[Item]) -> Item | None:
    """Put a float op into the epilogue of one of its operands. May compute the other one, in `operands`."""
    if "native_epilogues" in schedule.disabled or op not in (*_OPS, "div"):
        return None
    for index in reversed(range(1 if op == "div" else len(operands))):
        item = operands[index]
        if not isinstance(item, Deferred) or not isinstance(item.producer, WithEpilogue):
            continue
        if len(operands) == 1:
            longer = item.producer.then(op)
        elif (other := operands[1 - index]) is item:
            return None
        elif op != "add" and isinstance(other, View) and (number := other.constant) is not None:
            exact = op == "mul" or 2.0**-100 < abs(number) < 2.0**100
            longer = item.producer.then("scale", number if op == "mul" else 1 / number) if exact else None
        elif op == "div":
            return None
        else:
            operands[1 - index] = other = schedule.realize(other)
            aligned = item.align(other)
            longer = aligned and item.producer.then(op, operand=aligned)
        if longer is not None:
            return item._replace(producer=longer)
    return None
