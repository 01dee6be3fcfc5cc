"""Quantized weights. A matmul or a convolution reads one where it lies; anything else has it unpacked first."""

from __future__ import annotations

import dataclasses
import math

import torch

from accelshim.compiler.program import Op
from accelshim.compiler.program.formats import FORMATS
from accelshim.compiler.targets.native.declarations import Struct, pack
from accelshim.compiler.targets.native.ir.expressions import FLOATS
from accelshim.compiler.targets.native.ir.schedule import Deferred, Item, Producer, Schedule, defer
from accelshim.compiler.targets.native.ir.steps import Body, NativeStep, address
from accelshim.compiler.targets.native.ir.views import View

RUN = 32  # AS_RUN
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
FLOAT_DOT_ROWS, INT8_DOT_ROWS = 8, 32  # with more rows than these, a GEMM is faster


@dataclasses.dataclass(frozen=True)
class Unpacking:
    """One format's functions in C. `name` is in formats.py, or is that of a dtype of one byte."""

    name: str
    in_half: bool = False

    @property
    def block(self) -> tuple[int, int]:
        """Its values and bytes. A format whose blocks are shorter than a run is read a run at a time."""
        values, size = (FORMATS[self.name][:2]) if self.name in FORMATS else (1, 1)
        return (values, size) if values >= RUN else (RUN, RUN // values * size)

    @property
    def has_bytes(self) -> bool:
        """Whether a value is one byte, so that a row can start anywhere."""
        return self.name not in FORMATS

    @property
    def has_codes(self) -> bool:
        """Whether a value is a small integer times a scale, and perhaps an offset."""
        return FORMATS[self.name].scale is not None if self.name in FORMATS else self.name == "int8"

    def unpacker(self) -> Body:
        return self._instance("packed/unpack.h")

    def float_dot(self, rows: int) -> Body:
        if not self.has_codes or self.in_half or self.has_bytes or rows > 2:
            return self._instance("packed/gemv_float.h", rows=_tile_rows(rows))
        return self._instance("packed/gemv_codes.h", rows=rows, integers=False)

    def integer_dot(self, rows: int, depth: int, dot: str) -> Body:
        """`dot` is as `cpu.integer_dot` gives it."""
        record = FORMATS.get(self.name)
        is_linear = record is not None and record.values == RUN and not record.codes.levels
        bits = 8 if record is None or record.codes.levels else sum(part.width for part in record.codes.parts)
        instruction = "short_sums" if dot == "avx2" and rows > 2 and bits < 8 else dot
        choice: dict[str, int | str] = {"dot": f"AS_DOT_{instruction.upper()}", "code_bits": bits}
        choice["suits_wide"] = is_linear and depth >= 4 * RUN and rows <= 2
        return self._instance("packed/gemv_integers.h", rows=_tile_rows(rows), **choice)

    def _instance(self, template: str, **more: int | str) -> Body:
        """With the parameters that csrc/packed/values.h lists."""
        traits: dict[str, int | str]
        traits = {"group": RUN * self.has_codes, "zero": 0, "signed": True, "has_min": False, "scaled": False}
        if (record := FORMATS.get(self.name)) is not None:
            codes, scale = record.codes, record.scale
            traits |= {"zero": codes.zero, "signed": codes.signed or bool(codes.levels), "scaled": scale is None}
            traits["has_min"] = bool(record.shift or record.minimum)
            if scale is not None and scale.factors is not None:
                traits["group"] = record.values // scale.factors.length
        traits |= {"in_half": self.in_half, **more}
        numbers = {name: int(value) if isinstance(value, bool) else value for name, value in traits.items()}
        return Body.of_template(template, format=self.name, values=self.block[0], bytes=self.block[1], **numbers)


def _tile_rows(rows: int) -> int:
    return 4 if rows > 2 else rows  # AS_DOT_ROWS


@dataclasses.dataclass(frozen=True)
class Unpack(Producer):
    """`data` is dense. The deferred result lies in the same order, so a view of that also finds a value in `data`."""

    data: View
    unpacking: Unpacking
    scales: View | None = None
    span: int = 0  # the values that share one of those

    def packing(self, dot: Body | int = 0, dot_rows: int = 0, **for_fewer: Body) -> Struct:
        values, size = (1, 1) if self.unpacking.has_bytes else self.unpacking.block
        functions = {"unpack": self.unpacking.unpacker(), "dot": dot, "dot_rows": dot_rows, **for_fewer}
        scales = 0 if self.scales is None else address(self.scales)
        return pack("as_packing", **functions, scales=scales, span=self.span, block_values=values, block_bytes=size)

    def write(self, schedule: Schedule, out: View) -> bool:
        if out.buffer.dtype is not torch.float32 or out.dims != View.dense(out.buffer, out.shape, self.data.order).dims:
            return False
        count = math.prod(out.shape)
        args = pack("as_unpack_args", count=count, data=address(self.data), packing=self.packing(), out=address(out))
        schedule.steps.append(NativeStep("unpack", args, [out.buffer], f"unpack {self.unpacking.name} [{count}]"))
        return True


def is_packed(item: Item) -> bool:
    return isinstance(item, Deferred) and isinstance(item.producer, Unpack)


def has_kernel(op: Op) -> bool:
    """For an `unpack`. Scales that are kept apart must each cover whole runs."""
    if len(op.operands) == 1:
        return True
    span = math.prod(op.results[0].shape) // op.operands[1].shape[0]
    return span >= RUN and span.bit_count() == 1


def is_widening(op: Op) -> bool:
    """Whether it casts floats of one byte, which loops cannot read, to wider ones."""
    return op.kind == "cast" and op.operands[0].dtype in FLOAT8 and op.results[0].dtype in FLOATS


def unpack(schedule: Schedule, operands: list[Item], op: Op) -> Item:
    data, *scales = (_dense(schedule, item, tuple(range(len(item.shape)))) for item in operands)
    shape, unpacking = op.results[0].shape, Unpacking(op.attrs["format"], op.attrs["in_half"])
    span = math.prod(shape) // scales[0].shape[0] if scales else 0
    return defer(Unpack(data, unpacking, scales[0] if scales else None, span), torch.float32, shape)


def widen(schedule: Schedule, x: Item) -> Item:
    """A cast from int8 or a float of one byte."""
    view = schedule.plain(x)
    data = _dense(schedule, view, view.order)
    unpacking = Unpacking(str(data.buffer.dtype).removeprefix("torch."))
    return defer(Unpack(data, unpacking), torch.float32, data.shape, data.order)


def _dense(schedule: Schedule, x: Item, order: tuple[int, ...]) -> View:
    return schedule.suited(x, lambda view: view.dims == View.dense(view.buffer, view.shape, order).dims, order)
