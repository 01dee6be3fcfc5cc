"""Ops that put tensors together from pieces, or pick pieces out: each piece is written straight into the result."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from accelshim.compiler.targets.native.declarations import pack
from accelshim.compiler.targets.native.ir.expressions import filled
from accelshim.compiler.targets.native.ir.schedule import Item, Producer, Schedule
from accelshim.compiler.targets.native.ir.steps import NativeStep, operands
from accelshim.compiler.targets.native.ir.views import Axis, View, merge_axes


def _part(view: View, dim: int, start: int, count: int, step: int = 1) -> View:
    part = view.slice(dim, start, count, step)
    assert part is not None, "a plain view can be sliced anywhere"
    return part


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
        start = 0
        for part in self.parts:
            if count := part.shape[self.dim]:
                schedule.store(part, _part(out, self.dim, start, count))
            start += count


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
                    border = _part(out, dim, start, width)
                    schedule.store(filled(self.value, self.dtype, border.shape), border)
            if count == 0:
                return
            out = _part(out, dim, low, count)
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
            schedule.store(source, _part(out, dim, self.attrs["start"], source.shape[dim], self.attrs["step"]))


@dataclasses.dataclass(frozen=True)
class Gather(_Assembly):
    x: Item
    indices: Sequence[Item]
    attrs: Mapping[str, Any]

    def assemble(self, schedule: Schedule, out: View) -> None:
        schedule.steps.append(_indexed(schedule, "index_read", out, schedule.plain(self.x), self.indices, self.attrs))


def _indexed(
    schedule: Schedule, kernel: str, direct: View, table: View, indices: Sequence[Item], attrs: Mapping[str, Any]
) -> NativeStep:
    """An `as_index_args`: `direct` is walked in order, and `table` at the positions that the indices name."""
    views = [schedule.plain(index) for index in indices]
    first, after, rank = attrs["axis"], attrs["axis"] + len(views), len(views[0].dims)
    strides = [direct.strides, (*table.strides[:first], *[0] * rank, *table.strides[after:])]
    strides += ((*[0] * first, *view.strides, *[0] * (len(table.dims) - after)) for view in views)
    walk = (Axis(size, steps) for size, steps in zip(direct.shape, zip(*strides, strict=True), strict=True) if size > 1)
    axes = merge_axes(walk) or [Axis(1, (0,) * len(strides))]
    words = [*(axis.size for axis in axes), *operands([direct, table, *views], axes)]
    words += (number for dim in range(first, after) for number in (table.shape[dim], table.strides[dim]))
    args = pack("as_index_args", wrap=attrs["wrap"], rank=len(axes), count=len(strides), words=words)
    written = direct if kernel == "index_read" else table
    return NativeStep(kernel, args, [written.buffer], f"{kernel.replace('_', ' ')} [{math.prod(direct.shape)}]")
