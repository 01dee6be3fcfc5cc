"""Linear and cubic resizing, one dimension at a time."""

from __future__ import annotations

import dataclasses
import math

import torch

from accelshim.compiler.program import Op
from accelshim.compiler.targets.native.declarations import Struct, pack
from accelshim.compiler.targets.native.ir.schedule import (
    Deferred,
    Item,
    Producer,
    Schedule,
    allocate,
    defer,
    memory_order,
)
from accelshim.compiler.targets.native.ir.steps import Address, NativeStep, address
from accelshim.compiler.targets.native.ir.views import View


def _is_dense(view: View, dtype: torch.dtype, order: tuple[int, ...]) -> bool:
    return view.plain and (view.dims, view.buffer.dtype) == (allocate(dtype, view.shape, order).dims, dtype)


def _dense_address(schedule: Schedule, item: Item, dtype: torch.dtype, order: tuple[int, ...]) -> int | Address:
    view = item.view if isinstance(item, Deferred) else item
    suits = isinstance(view, View) and _is_dense(view, dtype, order)
    return address(schedule.realize(item) if suits else schedule.dense(item, order, dtype))


@dataclasses.dataclass(frozen=True)
class _Resample(Producer):
    x: Item
    indices: Item
    weights: Item
    dim: int
    order: tuple[int, ...]

    def write(self, schedule: Schedule, out: View) -> bool:
        if not _is_dense(out, torch.float32, self.order):
            return False
        first = self._pass_before() or self
        x = _dense_address(schedule, first.x, torch.float32, self.order)
        if first is self:
            kernel, args = "resample", self._args(schedule, x, address(out))
        else:
            passes = {"first": first._args(schedule, x, 0), "second": self._args(schedule, 0, address(out))}
            kernel, args = "resample_twice", pack("as_resample_twice_args", **passes)
        schedule.steps.append(NativeStep(kernel, args, [out.buffer], f"index {kernel} {list(out.shape)}"))
        return True

    def _pass_before(self) -> _Resample | None:
        """The resampling that gives `x`, if it is along the next dimension outwards: its rows can stay in the cache."""
        x = self.x
        if not (isinstance(x, Deferred) and x.view == x.home and isinstance(before := x.producer, _Resample)):
            return None
        is_next = before.order == self.order and self.order.index(before.dim) == self.order.index(self.dim) - 1
        return before if is_next else None

    def _args(self, schedule: Schedule, x: int | Address, out: int | Address) -> Struct:
        sizes, at = [self.x.shape[each] for each in self.order], self.order.index(self.dim)
        return pack(
            "as_resample_args",
            outer=math.prod(sizes[:at]),
            length=sizes[at],
            inner=math.prod(sizes[at + 1 :]),
            taps=self.indices.shape[0],
            count=self.indices.shape[1],
            indices=_dense_address(schedule, self.indices, torch.int64, (0, 1)),
            weights=_dense_address(schedule, self.weights, torch.float32, (0, 1)),
            x=x,
            out=out,
        )


def resample(operands: list[Item], op: Op) -> Item:
    x, indices, weights = operands
    order = memory_order(x)
    return defer(_Resample(x, indices, weights, op.attrs["dim"], order), torch.float32, op.results[0].shape, order)
