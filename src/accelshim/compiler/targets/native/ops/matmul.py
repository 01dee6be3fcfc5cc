"""Matrix multiplication, plain and grouped."""

from __future__ import annotations

import dataclasses
import math

import torch

from accelshim.compiler import arithmetic
from accelshim.compiler.program import Op
from accelshim.compiler.targets.native.cpu import extensions
from accelshim.compiler.targets.native.declarations import Struct, pack
from accelshim.compiler.targets.native.ir.expressions import FLOATS, Expression, filled
from accelshim.compiler.targets.native.ir.schedule import (
    Item,
    Schedule,
    defer,
    memory_order,
)
from accelshim.compiler.targets.native.ir.steps import address, dtype_code, weight_format
from accelshim.compiler.targets.native.ir.views import View
from accelshim.compiler.targets.native.ops.epilogue import WithEpilogue

_GEMV_ROWS = 12  # up to here a matmul is bound by reading its weight, whatever the arithmetic


def _as_matrix(view: View, rows: int, group_stride: int, row_stride: int, col_stride: int) -> Struct:
    strides = {"group_stride": group_stride, "row_stride": row_stride, "col_stride": col_stride}
    return pack("as_matrix", data=address(view), dtype=dtype_code(view), group_rows=rows, **strides)


def _matrix(view: View) -> Struct | None:
    """The `as_matrix` whose columns are the last dimension and whose rows are all the others, if there is one."""
    flat = view.reshape((math.prod(view.shape[:-1]), view.shape[-1]))
    if flat is None or view.buffer.dtype not in FLOATS:
        return None
    rows, columns = flat.dims
    if len(rows) > 2 or len(columns) > 1 or any(stride < 0 for _, stride in rows + columns):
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
    column_stride = column_stride if columns > 1 else 1
    row_stride = row_stride if rows > 1 else columns * column_stride
    group_stride = group_stride if groups > 1 else rows * row_stride
    return _as_matrix(view, rows, group_stride, row_stride, column_stride)


def _product(b: View, epilogue: Struct) -> Struct:
    (_, k, n), (group_stride, k_stride, n_stride) = b.shape, b.strides
    k_stride, n_stride = k_stride if k > 1 else 1, n_stride if n > 1 else k * k_stride
    strides = {"b_k_stride": k_stride, "b_n_stride": n_stride, "b_group_stride": group_stride}
    return pack("as_product", b=address(b), n=n, b_dtype=weight_format(b), **strides, epilogue=epilogue)


@dataclasses.dataclass(frozen=True)
class _Matmul(WithEpilogue):
    a: Struct
    b: View  # [groups, k, n]
    m: int
    variant: int

    def matrix(self, view: View) -> Struct | None:
        return _matrix(view)

    def call(self, epilogue: Struct) -> tuple[str, Struct]:
        k, b = self.b.shape[1], _product(self.b, epilogue)
        return "matmul", pack("as_matmul_args", m=self.m, k=k, variant=self.variant, a=self.a, count=1, products=[b])


@dataclasses.dataclass(frozen=True)
class _GroupedMatmul(WithEpilogue):
    a: View
    b: View
    ends: View

    def matrix(self, view: View) -> Struct | None:
        return grouped_matrix(view, 1)

    def call(self, epilogue: Struct) -> tuple[str, Struct]:
        sizes = {"m": self.a.shape[0], "k": self.a.shape[1], "groups": self.b.shape[0]}
        operands = {"ends": address(self.ends), "a": self.matrix(self.a), "product": _product(self.b, epilogue)}
        return "grouped_matmul", pack("as_grouped_matmul_args", **sizes, **operands)


def prefers_pairs(dtype: torch.dtype, rows: int) -> bool:
    """Whether the CPU's bfloat16 dot product would serve. It needs both operands stored as bfloat16 pairs."""
    return dtype is torch.bfloat16 and rows > _GEMV_ROWS and "avx512bf16" in extensions()


def is_paired(view: View, depth: int) -> bool:
    return view.buffer.dtype is torch.bfloat16 and view.strides[depth] == 1


def as_pairs(schedule: Schedule, x: Item, depth: int, order: tuple[int, ...] | None = None) -> View:
    """`x` as bfloat16, dense along `depth`. This rounds it as eager does."""
    return x if isinstance(x, View) and is_paired(x, depth) else schedule.dense(x, order, torch.bfloat16)


def matmul(schedule: Schedule, a: Item, b: Item, op: Op, variant: int) -> Item:
    (k, n), (_, dtype, shape) = b.shape[-2:], op.results[0]
    if k == 0:
        return filled(0, torch.float32, shape)
    groups, m = math.prod(b.shape[:-2]), math.prod(shape[:-1])
    pairs = prefers_pairs(dtype, m)
    if pairs and isinstance(b, Expression):  # such as a weight under autocast
        b = schedule.dense(b, memory_order(b), torch.bfloat16)
    right = schedule.plain(schedule.reshape(b, (groups, k, n)))
    if pairs and is_paired(right, 1):
        a = as_pairs(schedule, a, -1)
    describe = (lambda view: grouped_matrix(view, groups)) if groups > 1 else _matrix
    left = describe(schedule.suited(a, describe))
    assert left is not None
    producer = _Matmul(left, right, m, variant, label=f"matmul [{m}, {k}] x {n}", flops=arithmetic.of_op(op))
    return defer(producer, torch.float32, shape)


def grouped_matmul(schedule: Schedule, operands: list[Item], op: Op) -> Item:
    (a, b, ends), (_, dtype, shape) = operands, op.results[0]
    weights = schedule.plain(b)
    if prefers_pairs(dtype, shape[0] // max(b.shape[0], 1)) and is_paired(weights, 1):
        a = as_pairs(schedule, a, -1)
    rows, ends = schedule.suited(a, lambda view: grouped_matrix(view, 1)), schedule.dense(ends, dtype=torch.int64)
    label = f"matmul {list(a.shape)} x {shape[1]} in {b.shape[0]} groups"
    return defer(_GroupedMatmul(rows, weights, ends, label=label, flops=arithmetic.of_op(op)), torch.float32, shape)
