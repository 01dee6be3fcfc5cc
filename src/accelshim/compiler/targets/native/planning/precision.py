"""Which matmuls multiply in 8-bit integers. The choice goes by shapes and by what feeds a matmul, never by a name."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from accelshim.compiler.program import Op, Program, Value
from accelshim.compiler.program.ops import VIEWS
from accelshim.compiler.program.paging import reads_pages
from accelshim.compiler.program.polynomial import is_symbolic, typical
from accelshim.compiler.targets.native import cpu
from accelshim.compiler.targets.native.ir.cases import at_most
from accelshim.compiler.targets.native.ir.expressions import FLOATS
from accelshim.compiler.targets.native.library.templates import RUN, Unpacking
from accelshim.compiler.targets.native.ops.matmul import Integers, prefers_pairs
from accelshim.compiler.targets.native.ops.packed import INT8_DOT_ROWS

_FEW_ROWS = INT8_DOT_ROWS  # up to here, converting the weights costs more than integers save
_LEAST_WIDTH = 32
_MOST_RATIO = 16  # between a weight's two sides


class Precision:
    """`integers` holds, by op number, how a matmul uses them. `kept` says why others do not, if they were asked for.
    `in_bfloat16` has the attention ops that then round their operands, for the CPU's dot product of pairs."""

    def __init__(self, program: Program, precision: str) -> None:
        self._producers = {result: op for op in program.ops for result in op.results}
        self._decodes = bool(program.updates) or any(map(reads_pages, program.ops))  # it keeps a cache
        queries = (op.operands[0].shape for op in program.ops if op.kind == "attention")
        self._token_counts = [batch * count for batch, _, count, _ in queries if count != 1]
        self.integers: dict[int, Integers] = {}
        self.in_bfloat16: set[int] = set()
        self.kept: list[tuple[int, str]] = []
        self.byte_weights: set[Value] = set()  # casts from int8 that a matmul can do as it reads
        for index, op in enumerate(program.ops):
            choice: Integers | str | None = None
            if op.kind in ("matmul", "grouped_matmul") and op.results[0].dtype in FLOATS:
                if (cast := self._cast_from_int8(op.operands[1])) is not None:
                    self.byte_weights.add(cast)
                if cast and self._is_exact(op):
                    choice = Integers.EXACT
                elif precision == "int8":
                    choice = self._choose(op)
            elif op.kind == "attention" and precision == "int8" and _gains_from_pairs(op):
                self.in_bfloat16.add(index)
                self.kept.append((index, "kept in bfloat16: it is attention"))
            elif op.kind in ("conv", "attention") and precision == "int8":
                choice = "it is attention" if op.kind == "attention" else "it is a convolution"
            if isinstance(choice, Integers):
                self.integers[index] = choice
            elif choice is not None:
                self.kept.append((index, f"kept in full precision: {choice}"))

    def _is_exact(self, op: Op) -> bool:
        """Whether the model has itself quantized both operands, so that integers change nothing but the speed."""
        suits = op.kind == "matmul" and len(op.operands[1].shape) == 2 and cpu.integer_dot() is not None
        return suits and self._cast_from_int8(op.operands[0]) is not None and not at_most(_rows(op), _FEW_ROWS)

    def _choose(self, op: Op) -> Integers | str:
        weight = op.operands[1]
        (k, n), steps = map(typical, weight.shape[-2:]), list(self._steps_back(weight))
        is_computed = bool(steps) and steps[-1].kind != "unpack" and steps[-1].operands[0] in self._producers
        if is_computed or (weight in self._producers and not steps) or (op.kind == "matmul" and len(weight.shape) > 2):
            return "neither operand is a weight"
        has_codes = any(step.kind == "unpack" and Unpacking(step.attrs["format"]).has_codes for step in steps)
        has_codes = has_codes or self._cast_from_int8(weight) is not None
        is_dense = all(step.kind in VIEWS for step in steps) and not is_symbolic(*weight.shape)
        has_codes = has_codes or (is_dense and min(k, n) >= _LEAST_WIDTH and k % RUN == 0)  # it gets a copy in Q8_0
        if op.kind == "grouped_matmul":
            return Integers.BLOCKS if self._decodes and has_codes else "it serves a mixture of experts"
        if at_most(_rows(op), _FEW_ROWS):
            if (self._decodes or _rows(op) in self._token_counts) and has_codes and weight.shape[-2] % RUN == 0:
                return Integers.BLOCKS
            return "it has few rows, as modulation and time embeddings do"
        if min(k, n) < _LEAST_WIDTH or max(k, n) > _MOST_RATIO * min(k, n):
            return "one side is narrow, as in a model's first and last projections and in a LoRA"
        return Integers.ROTATED

    def _steps_back(self, value: Value) -> Iterator[Op]:
        """The views and conversions by which `value` came about, the last first."""
        while (op := self._producers.get(value)) is not None and (op.kind in VIEWS or op.kind in ("cast", "unpack")):
            yield op
            value = op.operands[0]

    def _cast_from_int8(self, value: Value) -> Value | None:
        op = next((op for op in self._steps_back(value) if op.kind not in VIEWS), None)
        return op.results[0] if op and op.kind == "cast" and op.operands[0].dtype is torch.int8 else None


def _gains_from_pairs(attention: Op) -> bool:
    *_, queries, depth = attention.operands[0].shape
    return depth % 2 == 0 and prefers_pairs(torch.bfloat16, queries) and not at_most(queries, _FEW_ROWS)


def _rows(op: Op) -> int:
    return math.prod(op.results[0].shape[:-1])
