"""Ops that put tensors together from pieces, or pick pieces out: each piece is written straight into the result."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from accelshim.compiler.program.polynomial import is_symbolic
from accelshim.compiler.targets.native.declarations import pack
from accelshim.compiler.targets.native.ir.expressions import FLOATS, filled, literal
from accelshim.compiler.targets.native.ir.schedule import Item, Producer, Schedule
from accelshim.compiler.targets.native.ir.steps import NativeStep, operands
from accelshim.compiler.targets.native.ir.views import Axis, Role, View, merge_axes

_NARROW, _LONG_ROW = 16, 2048  # in elements: less than a cache line, and so long that a line more costs nothing


def part(view: View, dim: int, start: int, count: int, step: int = 1) -> View:
    sliced = view.slice(dim, start, count, step)
    assert sliced is not None, "a plain view can be sliced anywhere"
    return sliced


class _Assembly(Producer):
    def write(self, schedule: Schedule, out: View) -> bool:
        if out.plain:
            self.assemble(schedule, out)
        return out.plain

    @abc.abstractmethod
    def assemble(self, schedule: Schedule, out: View) -> None: ...


@dataclasses.dataclass(frozen=True)
class Cat(_Assembly):
    parts: Sequence[Item]
    dim: int

    def assemble(self, schedule: Schedule, out: View) -> None:
        if (gather := self._as_gather(out)) is not None:
            return gather.assemble(schedule, out)
        start = 0
        for item in self.parts:
            if count := item.shape[self.dim]:
                schedule.store(item, part(out, self.dim, start, count))
            start += count

    def _as_gather(self, out: View) -> Gather | None:
        """Pieces of the same rows, as in reflection padding, in one pass: a narrow piece alone would take a pass."""
        dim, views = self.dim, [item for item in self.parts if isinstance(item, View) and item.shape[self.dim]]
        widths = [view.shape[dim] for view in views]
        if is_symbolic(*widths, *(number for view in views for number in (view.offset, view.strides[dim]))):
            return None
        if out.strides[dim] != 1 or not out.shape[dim] == sum(widths) <= _LONG_ROW or min(widths) >= _NARROW:
            return None
        rows = {(view.buffer, view.dims[:dim], view.dims[dim + 1 :]) for view in views}
        if len(rows) > 1 or any(len(view.dims[dim]) > 1 for view in views):
            return None
        positions = [view.offset + i * view.strides[dim] for view in views for i in range(view.shape[dim])]
        first, dims = min(positions), views[0].dims
        table = View(views[0].buffer, first, (*dims[:dim], ((max(positions) + 1 - first, 1),), *dims[dim + 1 :]))
        if not table.plain or table.buffer.dtype not in FLOATS or out.buffer.dtype is not table.buffer.dtype:
            return None
        index = literal([position - first for position in positions], torch.int64, (len(positions),))
        return Gather(table, [index], {"axis": dim, "wrap": False})


@dataclasses.dataclass(frozen=True)
class Interleave(_Assembly):
    """Images whose pixels lie `steps` apart in the result, each from a first pixel of its own."""

    phases: Sequence[tuple[tuple[int, ...], Item]]
    steps: tuple[int, ...]

    def write(self, schedule: Schedule, out: View) -> bool:
        """Unless its channels are neighbours, a phase would be written an element at a time."""
        return out.strides[1] in (0, 1) and super().write(schedule, out)

    def assemble(self, schedule: Schedule, out: View) -> None:
        for starts, image in self.phases:
            pixels = out
            for dim, (start, step) in enumerate(zip(starts, self.steps, strict=True), 2):
                pixels = part(pixels, dim, start, image.shape[dim], step)
            schedule.store(image, pixels)


@dataclasses.dataclass(frozen=True)
class Pad(_Assembly):
    x: Item
    dtype: torch.dtype
    low: tuple[int, ...]
    high: tuple[int, ...]
    value: Any

    @property
    def zeros_around_image(self) -> bool:
        return self.value == 0 and not any(self.low[:2] + self.high[:2]) and 0 not in self.x.shape

    def assemble(self, schedule: Schedule, out: View) -> None:
        for dim, (low, count, high) in enumerate(zip(self.low, self.x.shape, self.high, strict=True)):
            for start, width in ((0, low), (low + count, high)):
                if width:
                    border = part(out, dim, start, width)
                    schedule.store(filled(self.value, self.dtype, border.shape), border)
            if count == 0:
                return
            out = part(out, dim, low, count)
        schedule.store(self.x, out)


@dataclasses.dataclass(frozen=True)
class Overwrite(_Assembly):
    """`update_slice` or `index_put`: a copy of `x`, unless that is where the result goes, and then the change."""

    kind: str
    x: Item
    operands: Sequence[Item]
    attrs: Mapping[str, Any]

    def assemble(self, schedule: Schedule, out: View) -> None:
        source, *indices = self.operands
        schedule.overwritten.add(out.buffer)
        if self.x is not out:
            schedule.store(self.x, out)
        if 0 in source.shape:
            return
        if self.kind == "index_put":
            kernel = "index_add" if self.attrs["accumulate"] else "index_write"
            schedule.steps.append(_indexed(schedule, kernel, schedule.plain(source), out, indices, self.attrs))
        else:
            dim = self.attrs["dim"]
            schedule.store(source, part(out, dim, self.attrs["start"], source.shape[dim], self.attrs["step"]))


@dataclasses.dataclass(frozen=True)
class Gather(_Assembly):
    x: Item
    indices: Sequence[Item]
    attrs: Mapping[str, Any]

    def assemble(self, schedule: Schedule, out: View) -> None:
        schedule.steps.append(_indexed(schedule, "index_read", out, schedule.plain(self.x), self.indices, self.attrs))


def _counts_within(index: View, size: int) -> bool:
    """Whether it is the position along one of its own dimensions, as `gather` has for all but one, and below `size`."""
    moving = [factors for factors in index.dims if any(stride for _, stride in factors)]
    counts = index.buffer.role is Role.COUNTER and index.offset == 0 and len(moving) == 1
    if not counts or len(moving[0]) > 1 or moving[0][0][1] != 1:
        return False
    return not is_symbolic(room := size - moving[0][0][0]) and room >= 0


def _indexed(
    schedule: Schedule, kernel: str, direct: View, table: View, indices: Sequence[Item], attrs: Mapping[str, Any]
) -> NativeStep:
    """An `as_index_args`: `direct` is walked in order, and `table` at the positions that the indices name."""
    first, after, rank = attrs["axis"], attrs["axis"] + len(indices), len(indices[0].shape)
    views, addressed, own = [], [], [0] * rank
    for dim, index in enumerate(indices, first):
        if isinstance(index, View) and _counts_within(index, table.shape[dim]):  # it is one more stride of the table
            own = [step + stride * table.strides[dim] for step, stride in zip(own, index.strides, strict=True)]
        else:
            views.append(schedule.plain(index))
            addressed.append(dim)
    strides = [direct.strides, (*table.strides[:first], *own, *table.strides[after:])]
    strides += ((*[0] * first, *view.strides, *[0] * (len(table.dims) - after)) for view in views)
    walk = map(Axis, direct.shape, zip(*strides, strict=True))
    axes = merge_axes(axis for axis in walk if axis.size not in (0, 1)) or [Axis(1, (0,) * len(strides))]
    words = [*(axis.size for axis in axes), *operands([direct, table, *views], axes)]
    words += (number for dim in addressed for number in (table.shape[dim], table.strides[dim]))
    checks = {"wrap": attrs["wrap"], "check_first": table.buffer.role is Role.INPUT}
    args = pack("as_index_args", **checks, rank=len(axes), count=len(strides), words=words)
    written = direct if kernel == "index_read" else table
    return NativeStep(kernel, args, [written.buffer], f"{kernel.replace('_', ' ')} [{math.prod(direct.shape)}]")
