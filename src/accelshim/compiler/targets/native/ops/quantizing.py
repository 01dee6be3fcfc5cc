"""Copies of dense weights in 8-bit integers, for `precision="int8"`. `running/copies.py` keeps them between calls."""

from __future__ import annotations

import math
from typing import Any

import torch

from accelshim.compiler.program.polynomial import is_symbolic
from accelshim.compiler.targets.native.declarations import Struct, pack
from accelshim.compiler.targets.native.ir.schedule import Item, Schedule, defer
from accelshim.compiler.targets.native.ir.steps import Copy, NativeStep, address, weight_format
from accelshim.compiler.targets.native.ir.views import Buffer, Role, View
from accelshim.compiler.targets.native.library.templates import Unpacking
from accelshim.compiler.targets.native.ops.packed import Unpack

_Q8_0 = Unpacking("q8_0")
_ROTATED, _SLICE, _WIDEST_PANEL = 64, 1536, 64  # as in csrc/int8/int8.h


def is_dense_weight(schedule: Schedule, b: Item) -> bool:
    """Whether it is a view of an input that the program only reads, with numbers for its sizes."""
    if not isinstance(b, View) or b.buffer not in schedule.read_only or not b.buffer.dtype.is_floating_point:
        return False
    return b.plain and 0 not in b.shape and not is_symbolic(*b.shape, *b.strides, b.offset)


def as_blocks(schedule: Schedule, b: View) -> Item:
    """The weight, [groups, k, n], read from a copy in Q8_0. No call can run without that."""
    (groups, k, n), (values, size) = b.shape, _Q8_0.block
    data = _copy(schedule, b, "blocks", groups * k * n // values * size, pack("as_integer_loops"))
    return schedule.permute(defer(Unpack(data, _Q8_0), torch.float32, (groups, n, k)), (0, 2, 1))


def as_panels(schedule: Schedule, b: View, integers: Struct) -> View:
    """The weight as the int8 GEMM quantizes it. Where there is no such copy, its address is null."""
    return _copy(schedule, b, "panels", panel_bytes(b.shape[1], b.shape[2], integers), integers)


def panel_bytes(k: int, n: int, integers: Struct) -> int:
    lanes = math.ceil(k / _ROTATED) * _ROTATED // integers.fields["lane_values"]
    return 4 * (math.ceil(k / _SLICE) + lanes) * math.ceil(n / _WIDEST_PANEL) * _WIDEST_PANEL


def _copy(schedule: Schedule, b: View, form: str, size: int, integers: Struct) -> View:
    maker: Any = integers.fields.get("quantize")
    key = f"{form} {maker and maker.name} {b.buffer.dtype} {b.shape} {b.strides} {b.offset}"
    if (b.buffer, key) not in schedule.copies:
        out, (groups, k, n) = View.dense(Buffer(torch.uint8, size, Role.COPY), (size,)), b.shape
        strides = dict(zip(("b_group_stride", "b_k_stride", "b_n_stride"), b.strides, strict=True))
        weight = pack("as_product", b=address(b), b_dtype=weight_format(b), n=n, **strides)
        args = pack("as_quantize_args", groups=groups, k=k, out=address(out), integers=integers, weight=weight)
        step = NativeStep(f"quantize_{form}", args, [out.buffer], f"quantize {list(b.shape)} to {form}")
        schedule.copies[b.buffer, key] = Copy(step, b.buffer, key, is_needed=form == "blocks")
    return View.dense(schedule.copies[b.buffer, key].step.writes[0], (size,))
