"""Matmuls that torch computes, on a CPU's matrix units, from operands that only our kernels can read or quantize.

What torch is given lasts for the one op.
"""

from __future__ import annotations

import enum
import math

import torch

from accelshim.compiler.targets.native.declarations import CONSTANTS, pack
from accelshim.compiler.targets.native.ir.expressions import Expression
from accelshim.compiler.targets.native.ir.schedule import Deferred, Item, Schedule, allocate
from accelshim.compiler.targets.native.ir.steps import NativeStep, TorchStep, address, dtype_code
from accelshim.compiler.targets.native.ir.views import Buffer, Role, View
from accelshim.compiler.targets.native.library.templates import RUN, signed_quantizer
from accelshim.compiler.targets.native.ops.matmul import Integers
from accelshim.compiler.targets.native.ops.packed import Unpack

_ROTATED, _SLICE = 64, 1536  # AS_ROTATED and AS_INT8_SLICE


class Route(enum.Enum):
    """The ways in which torch can run an op that our kernels could."""

    FLOATS = "floats"  # in the op's own type
    INTEGERS = "integers"  # a matmul in int8


def _packing_of(rows: Item) -> Unpack | None:
    """If this matrix is a packed weight whose rows can be unpacked where they lie."""
    if not isinstance(rows, Deferred) or not isinstance(packed := rows.producer, Unpack):
        return None
    if len(rows.shape) != 2 or not rows.view.plain or rows.view.strides[1] != 1:
        return None
    return packed if packed.unpacking.has_bytes or rows.shape[1] % RUN == rows.view.strides[0] % RUN == 0 else None


def _write(schedule: Schedule, rows: Item, start: int, count: int, out: View, **rounding: object) -> NativeStep:
    """The step that writes `count` columns of a matrix, which is a plain view or has a packing, to `out`."""
    source: dict[str, object]
    if isinstance(rows, View):
        part = rows.slice(1, start, count)
        assert part is not None
        view, source = rows, {"data": address(part), "dtype": dtype_code(rows)}
    else:
        packed = _packing_of(rows)
        assert isinstance(rows, Deferred) and packed is not None
        packing = pack("as_packing", **packed.packing().fields | {"first": start})
        view, source = rows.view, {"data": address(packed.data), "dtype": CONSTANTS["AS_PACKED"], "packing": packing}
    layout = {"rows": view.shape[0], "cols": count, "row_stride": view.strides[0], "col_stride": view.strides[1]}
    args = pack("as_operand_args", **layout, **source, **rounding, out=address(out), out_dtype=dtype_code(out))
    label = f"{'quantize' if rounding else 'unpack'} [{view.shape[0]}, {count}]"
    schedule.steps.append(step := NativeStep("write_operand", args, [out.buffer], label))
    return step


def unpacked(schedule: Schedule, weight: Item, dtype: torch.dtype) -> Item:
    """A Linear's packed weight in `dtype`, in one pass and in its own layout. Any other operand is left as it is."""
    if not isinstance(weight, Deferred) or len(weight.shape) != 2:
        return weight
    if _packing_of(rows := schedule.permute(weight, (1, 0))) is None:
        return weight
    _write(schedule, rows, 0, rows.shape[1], out := allocate(dtype, rows.shape))
    return out.permute((1, 0))


def _quantized(schedule: Schedule, rows: Item, start: int, count: int, exact: bool) -> tuple[View, Buffer]:
    """The integers of `count` columns of a matrix, and a scale for each row."""
    codes = allocate(torch.int8, (rows.shape[0], math.ceil(count / _ROTATED) * _ROTATED))
    scales = allocate(torch.float32, rows.shape[:1])
    step = _write(schedule, rows, start, count, codes, quantize=signed_quantizer(exact), scales=address(scales))
    step.writes.append(scales.buffer)
    return codes, scales.buffer


def in_integers(schedule: Schedule, a: Item, b: Item, index: int, integers: Integers) -> Item:
    """The program's op number `index`, with the slices, rotation and scales of csrc/int8/int8.h.

    Torch gives each slice's exact sums, and a loop scales them and adds them to those before.
    """
    (*outer, k), n, exact = a.shape, b.shape[1], integers is Integers.EXACT
    tokens, shape = schedule.plain(schedule.reshape(a, (math.prod(outer), k))), (*outer, n)
    weights = schedule.permute(b, (1, 0))
    weights = weights if _packing_of(weights) else schedule.plain(weights)
    depth = math.ceil(k / math.ceil(k / _SLICE) / _ROTATED) * _ROTATED
    total: Expression | None = None
    for start in range(0, k, depth):
        before = None if total is None else schedule.realize(total)
        count = min(depth, k - start)
        (left, left_scales), (right, right_scales) = (
            _quantized(schedule, rows, start, count, exact) for rows in (tokens, weights)
        )
        if start == 0 and isinstance(first := schedule.steps[-1], NativeStep):
            first.fusions.append(integers.value)
        sums = Buffer(torch.int32, math.prod(shape), Role.RESULT)
        operands = [left, right.permute((1, 0))]
        schedule.steps.append(TorchStep(index, operands, [sums], "torch matmul in int8", in_integers=True))
        total = Expression.of("cast", torch.float32, View.dense(sums, shape))
        for scales in (View.dense(right_scales, (*[1] * len(outer), n)), View.dense(left_scales, (*outer, 1))):
            total = Expression.of("mul", torch.float32, total, scales.broadcast(shape))
        total = total if before is None else Expression.of("add", torch.float32, total, before)
    assert total is not None
    return total
