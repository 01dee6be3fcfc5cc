"""Matrix multiplication, plain and grouped."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math

import torch

from accelshim.compiler import arithmetic
from accelshim.compiler.program import Op
from accelshim.compiler.program.polynomial import content, is_symbolic, typical
from accelshim.compiler.targets.native.cpu import instruction_set, integer_dot
from accelshim.compiler.targets.native.declarations import CONSTANTS, Struct, pack
from accelshim.compiler.targets.native.ir.expressions import FLOATS, Expression, filled
from accelshim.compiler.targets.native.ir.schedule import (
    Deferred,
    Item,
    Schedule,
    defer,
    memory_order,
)
from accelshim.compiler.targets.native.ir.steps import address, dtype_code, weight_format
from accelshim.compiler.targets.native.ir.views import View
from accelshim.compiler.targets.native.library.templates import RUN, IntegerLoops
from accelshim.compiler.targets.native.ops import quantizing
from accelshim.compiler.targets.native.ops.epilogue import WithEpilogue
from accelshim.compiler.targets.native.ops.packed import FLOAT_DOT_ROWS, INT8_DOT_ROWS, Unpack

_GEMV_ROWS = 12  # up to here a matmul is bound by reading its weight, whatever the arithmetic
_KEPT = "int8_copy"  # the report's name for reading a dense weight from its copy in Q8_0


class Integers(enum.Enum):
    """The ways to multiply in 8-bit integers, each with its name among the report's fusions."""

    ROTATED = "int8_matmul"  # both operands are rotated and rounded, as csrc/int8/int8.h describes
    BLOCKS = "int8_blocks"  # a few rows are rounded, and meet a quantized weight's own codes
    EXACT = "int8_operands"  # both operands are int8 already


def integer_loops(dot: str, exact: bool) -> Struct:
    """`dot` is as `cpu.integer_dot` gives it."""
    return pack("as_integer_loops", **IntegerLoops.of(dot, exact)._asdict())


def _as_matrix(view: View, rows: int, group_stride: int, row_stride: int, col_stride: int) -> Struct:
    strides = {"group_stride": group_stride, "row_stride": row_stride, "col_stride": col_stride}
    return pack("as_matrix", data=address(view), dtype=dtype_code(view), group_rows=rows, **strides)


def _matrix(view: View) -> Struct | None:
    """The `as_matrix` whose columns are the last dimension and whose rows are all the others, if there is one."""
    flat = view.reshape((math.prod(view.shape[:-1]), view.shape[-1]))
    if flat is None or view.buffer.dtype not in FLOATS:
        return None
    rows, columns = flat.dims
    if len(rows) > 2 or len(columns) > 1 or any(typical(stride) < 0 for _, stride in rows + columns):
        return None
    column_stride = columns[0][1] if columns else 1
    group_rows, row_stride = rows[-1] if rows else (1, view.shape[-1] * column_stride)
    group_stride = rows[0][1] if len(rows) == 2 else group_rows * row_stride
    return _as_matrix(view, group_rows, group_stride, row_stride, column_stride)


def grouped_matrix(view: View, groups: int) -> Struct | None:
    """As `_matrix`, with the rows in exactly this many groups."""
    rows, columns = math.prod(view.shape[:-1]) // groups, view.shape[-1]
    split = view.reshape((groups, rows, columns))
    if split is None or not split.plain or split.buffer.dtype not in FLOATS:
        return None
    group_stride, row_stride, column_stride = split.strides
    column_stride = column_stride if columns != 1 else 1
    row_stride = row_stride if rows != 1 else columns * column_stride
    group_stride = group_stride if groups != 1 else rows * row_stride
    return _as_matrix(view, rows, group_stride, row_stride, column_stride)


@dataclasses.dataclass(frozen=True)
class _Weight:
    """The right operand, [groups, k, n]. If it is `packed`, the view only says where in that each value lies."""

    view: View
    packed: Unpack | None = None
    packing: Struct | None = None
    fusions: tuple[str, ...] = ()
    panels: View | None = None  # a copy for the int8 GEMM

    @classmethod
    def of(cls, schedule: Schedule, b: Item, rows: int, in_integers: bool) -> _Weight:
        """`rows` is how many it is likely to be multiplied by."""
        if in_integers and isinstance(b, View) and quantizing.is_dense_weight(schedule, b):
            weight = cls.of(schedule, quantizing.as_blocks(schedule, b), rows, in_integers)
            return dataclasses.replace(weight, fusions=(_KEPT, *weight.fusions[1:]))
        if not isinstance(b, Deferred) or not isinstance(packed := b.producer, Unpack):
            return cls(schedule.plain(b))
        unpacking, (_, k, _), (group_stride, k_stride, n_stride) = packed.unpacking, b.shape, b.view.strides
        common = math.gcd(*map(content, (k, group_stride, n_stride)))
        if not b.view.plain or k_stride != 1 or (common % RUN and not unpacking.has_bytes):
            return cls(schedule.plain(b))
        most = INT8_DOT_ROWS if in_integers else FLOAT_DOT_ROWS
        if (not is_symbolic(rows) and rows > most) or common % unpacking.block[0]:
            return cls(b.view, packed, packed.packing(), ("packed_weight",))
        dot = integer_dot() if in_integers else None
        for_rows = functools.partial(unpacking.integer_dot, depth=content(k), dot=dot) if dot else unpacking.float_dot
        if is_symbolic(rows):
            packing = packed.packing(for_rows(most), most, dot_one=for_rows(1), dot_two=for_rows(2))
        else:
            packing = packed.packing(for_rows(rows), most)
        return cls(b.view, packed, packing, ("packed_weight", *[Integers.BLOCKS.value] * bool(dot)))

    @property
    def takes_pairs(self) -> bool:
        return self.packed is not None or is_paired(self.view, 1)

    @property
    def label(self) -> str:
        return f"{self.view.shape[2]}{f' {self.packed.unpacking.name}' if self.packed else ''}"

    def product(self, epilogue: Struct) -> Struct:
        (_, k, n), (group_stride, k_stride, n_stride) = self.view.shape, self.view.strides
        k_stride, n_stride = k_stride if k != 1 else 1, n_stride if n != 1 else k * k_stride
        fields = {"n": n, "b_k_stride": k_stride, "b_n_stride": n_stride, "b_group_stride": group_stride}
        if self.packed is None:
            data, panels = address(self.view), 0 if self.panels is None else address(self.panels)
            dtype = weight_format(self.view)
            return pack("as_product", b=data, b_dtype=dtype, panels=panels, **fields, epilogue=epilogue)
        data, dtype = address(self.packed.data), CONSTANTS["AS_PACKED"]
        return pack("as_product", b=data, b_dtype=dtype, packing=self.packing, **fields, epilogue=epilogue)


@dataclasses.dataclass(frozen=True)
class _Matmul(WithEpilogue):
    a: Struct
    b: _Weight
    m: int
    item_rows: int
    integers: Struct

    def matrix(self, view: View) -> Struct | None:
        return _matrix(view)

    def call(self, epilogue: Struct) -> tuple[str, Struct]:
        fields = {"m": self.m, "k": self.b.view.shape[1], "integers": self.integers}
        operands = {"a": self.a, "item_rows": self.item_rows, "count": 1, "products": [self.b.product(epilogue)]}
        return "matmul", pack("as_matmul_args", **fields, **operands)


@dataclasses.dataclass(frozen=True)
class _GroupedMatmul(WithEpilogue):
    a: View
    b: _Weight
    ends: View

    def matrix(self, view: View) -> Struct | None:
        return grouped_matrix(view, 1)

    def call(self, epilogue: Struct) -> tuple[str, Struct]:
        sizes = {"m": self.a.shape[0], "k": self.a.shape[1], "groups": self.b.view.shape[0]}
        operands = {"ends": address(self.ends), "a": self.matrix(self.a), "product": self.b.product(epilogue)}
        return "grouped_matmul", pack("as_grouped_matmul_args", **sizes, **operands)


def prefers_pairs(dtype: torch.dtype, rows: int) -> bool:
    """Whether the CPU's bfloat16 dot product would serve. It needs both operands stored as bfloat16 pairs."""
    return dtype is torch.bfloat16 and typical(rows) > _GEMV_ROWS and instruction_set().pairs is not None


def is_paired(view: View, depth: int) -> bool:
    return view.buffer.dtype is torch.bfloat16 and view.strides[depth] == 1


def as_pairs(schedule: Schedule, x: Item, depth: int, order: tuple[int, ...] | None = None) -> View:
    """`x` as bfloat16, dense along `depth`. This rounds it as eager does."""
    return x if isinstance(x, View) and is_paired(x, depth) else schedule.dense(x, order, torch.bfloat16)


def matmul(schedule: Schedule, a: Item, b: Item, op: Op, integers: Integers | None) -> Item:
    (k, n), (_, dtype, shape) = b.shape[-2:], op.results[0]
    if k == 0:
        return filled(0, torch.float32, shape)
    groups, m = math.prod(b.shape[:-2]), math.prod(shape[:-1])
    pairs = prefers_pairs(dtype, m)
    if pairs and isinstance(b, Expression):  # such as a weight under autocast
        b = schedule.dense(b, memory_order(b), torch.bfloat16)
    right = _Weight.of(schedule, schedule.reshape(b, (groups, k, n)), m, integers is Integers.BLOCKS)
    loops, label, fusions = pack("as_integer_loops"), f"matmul [{m}, {k}] x {right.label}", right.fusions
    if integers in (Integers.ROTATED, Integers.EXACT) and (dot := integer_dot()):
        loops, fusions = integer_loops(dot, integers is Integers.EXACT), (*fusions, integers.value)
        label += " in int8"
        if integers is Integers.ROTATED and quantizing.is_dense_weight(schedule, right.view):
            right = dataclasses.replace(right, panels=quantizing.as_panels(schedule, right.view, loops))
    elif pairs and right.takes_pairs and integers is None:
        a = as_pairs(schedule, a, -1)
    describe = (lambda view: grouped_matrix(view, groups)) if groups != 1 else _matrix
    left = describe(schedule.suited(a, describe))
    assert left is not None
    item_rows = math.prod(shape[1:-1]) if groups == 1 and len(shape) > 2 else 0
    producer = _Matmul(left, right, m, item_rows, loops, label=label, flops=arithmetic.of_op(op), fusions=fusions)
    return defer(producer, torch.float32, shape)


def grouped_matmul(schedule: Schedule, operands: list[Item], op: Op, integers: Integers | None) -> Item:
    (a, b, ends), (_, dtype, shape) = operands, op.results[0]
    weights = _Weight.of(schedule, b, 1, integers is Integers.BLOCKS)  # when decoding, most experts get one row or none
    if prefers_pairs(dtype, shape[0] // (b.shape[0] or 1)) and weights.takes_pairs:
        a = as_pairs(schedule, a, -1)
    rows, ends = schedule.suited(a, lambda view: grouped_matrix(view, 1)), schedule.dense(ends, dtype=torch.int64)
    label = f"matmul {list(a.shape)} x {weights.label} in {b.shape[0]} groups"
    producer = _GroupedMatmul(rows, weights, ends, label=label, flops=arithmetic.of_op(op), fusions=weights.fusions)
    return defer(producer, torch.float32, shape)
