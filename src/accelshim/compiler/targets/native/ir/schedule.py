"""The list of steps under construction, and the ways to get a value into memory.

While a value has one reader, it is not computed: the planner holds it as an expression or a deferred kernel call. The
reader then fuses that work into its own, or tells it where to write. All fusion comes from this.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import torch

from accelshim.compiler.program.polynomial import typical
from accelshim.compiler.program.sizes import inverse_permutation
from accelshim.compiler.targets.native.ir import loops
from accelshim.compiler.targets.native.ir.expressions import Expression, Term, leaves, map_leaves, storage_of
from accelshim.compiler.targets.native.ir.steps import Copy, Step
from accelshim.compiler.targets.native.ir.views import Buffer, Role, View, coalesce, common_axes


class Producer(abc.ABC):
    """Steps that can write their result into a view that the reader chooses."""

    @abc.abstractmethod
    def write(self, schedule: Schedule, out: View) -> bool:
        """Add the steps and return True, or add nothing and return False. A dense `out` in home order must do."""


class Deferred(NamedTuple):
    """A producer's result. `home` is where it goes unless the reader says otherwise; `view` is `home` reshaped."""

    producer: Producer
    home: View
    view: View

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    def align(self, other: View) -> View | None:
        """`other`, which has the shape of `view`, with the reshapes undone so that it has the shape of `home`."""
        if self.view == self.home:
            return other
        axes = common_axes((self.view, other), range(len(other.dims)))
        if axes is None:
            return None
        axes.sort(key=lambda axis: -typical(axis.strides[0]))
        flat = View(other.buffer, other.offset, (coalesce((axis.size, axis.strides[1]) for axis in axes),))
        order, shape = self.home.order, self.home.shape
        ordered = flat.reshape([shape[dim] for dim in order])
        return ordered and ordered.permute(inverse_permutation(order))


Item = Expression | View | Deferred


def memory_order(item: Item) -> tuple[int, ...]:
    """The layout that is cheapest to write: that of the largest operand, and on a tie an intermediate's."""
    if isinstance(item, Deferred):
        return item.view.order
    order = max(leaves(item), key=lambda view: (typical(view.distinct), view.buffer.role is Role.SCRATCH)).order
    if isinstance(item, Expression) and item.by_rows:
        last = len(order) - 1
        return (*(dim for dim in order if dim != last), last)
    return order


def allocate(dtype: torch.dtype, shape: Sequence[int], order: Sequence[int] | None = None) -> View:
    return View.dense(Buffer(dtype, math.prod(shape)), shape, order)


def defer(producer: Producer, dtype: torch.dtype, shape: Sequence[int], order: Sequence[int] | None = None) -> Deferred:
    home = allocate(storage_of(dtype), shape, order)
    return Deferred(producer, home, home)


class Schedule:
    """`disabled` holds the switches that are off."""

    def __init__(self, disabled: Collection[str]) -> None:
        self.steps: list[Step] = []
        self.disabled = disabled
        self.overwritten: set[Buffer] = set()  # those in which some element is written twice
        self.read_only: set[Buffer] = set()  # the inputs that the program does not update
        self.copies: dict[tuple[Buffer, str], Copy] = {}  # of weights, by their source and key
        self._stored: dict[tuple[View, tuple[int, ...], torch.dtype], View] = {}

    def store(self, item: Item, out: View) -> None:
        """Write `item` to `out`, which has its shape."""
        if 0 in out.shape:
            return
        if isinstance(item, Deferred):
            aligned = item.align(out)
            if aligned is not None and item.producer.write(self, aligned):
                return
            item = self.realize(item)
        if isinstance(item, Expression) and item.by_rows and len(out.dims[-1]) > 1:
            item = self.realize(item)
        self.steps.append(loops.elementwise(item, out) or loops.required(loops.elementwise(self.untangle(item), out)))

    def realize(self, item: Item, order: Sequence[int] | None = None) -> View:
        """`item` in memory. `order` is the layout for an expression that has yet to be computed."""
        if isinstance(item, View):
            return item
        if isinstance(item, Deferred):
            written = item.producer.write(self, item.home)
            assert written, "a producer must accept its own home"
            return item.view
        out = allocate(storage_of(item.dtype), item.shape, order or memory_order(item))
        self.store(item, out)
        return out

    def term(self, item: Item) -> Term:
        """`item` as something that a loop can read."""
        return self.realize(item) if isinstance(item, Deferred) else item

    def dense(self, item: Item, order: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> View:
        """A copy of `item` that must not be written to; row-major unless `order` is given."""
        order = tuple(order or range(len(item.shape)))
        if not isinstance(item, View):
            natural = item.home.buffer.dtype if isinstance(item, Deferred) else storage_of(item.dtype)
            self.store(item, out := allocate(dtype or natural, item.shape, order))
            return out
        key = item, order, dtype or item.buffer.dtype
        if key not in self._stored:
            self._stored[key] = allocate(key[2], item.shape, order)
            self.store(item, self._stored[key])
        return self._stored[key]

    def was_overwritten(self, buffer: Buffer) -> None:
        """Copies that were made of it no longer stand for it."""
        self.overwritten.add(buffer)
        self._stored = {key: copy for key, copy in self._stored.items() if key[0].buffer is not buffer}

    def suited(self, item: Item, suits: Callable[[View], object], order: Sequence[int] | None = None) -> View:
        """`item` in a layout that `suits` accepts: where it is, if that will do, and else dense in `order`."""
        if isinstance(item, Expression) or not suits(item if isinstance(item, View) else item.view):
            return self.dense(item, order)
        return self.realize(item)

    def plain(self, item: Item) -> View:
        """`item` with one stride to a dimension."""
        if isinstance(item, View) and not item.plain:
            return self._compact(item, item.order)
        return self.suited(item, lambda view: view.plain, memory_order(item))

    def untangle(self, term: Term) -> Term:
        """`term` with its multi-factor views copied, so that one loop nest can walk all its operands."""
        untangled = map_leaves(term, lambda view: self._compact(view) if max(map(len, view.dims)) > 1 else view)
        assert untangled is not None
        return untangled

    def _compact(self, view: View, order: Sequence[int] | None = None) -> View:
        """As `dense`, but a dimension that is only a broadcast stays one."""
        dims = tuple(factors if any(stride for _, stride in factors) else () for factors in view.dims)
        return self.dense(view._replace(dims=dims), order).broadcast(view.shape)

    def move(self, item: Item, change: Callable[[View], View | None], *, keeps_rows: bool, keeps_all: bool) -> Item:
        """Apply a view op. `keeps_rows`: it leaves the last dimension alone; `keeps_all`: each element stays, once."""
        if isinstance(item, Deferred):
            if keeps_all and (view := change(item.view)) is not None:
                return item._replace(view=view)
            item = self.realize(item)
        elif isinstance(item, Expression) and item.by_rows and not keeps_rows:
            item = self.realize(item)
        moved = map_leaves(item, change) or change(self.dense(item))
        assert moved is not None, "every view op applies to dense memory"
        return moved

    def reshape(self, item: Item, shape: Sequence[int]) -> Item:
        keeps_rows = item.shape[-1:] == tuple(shape[-1:])
        return self.move(item, lambda view: view.reshape(shape), keeps_rows=keeps_rows, keeps_all=True)

    def permute(self, item: Item, dims: Sequence[int]) -> Item:
        keeps_rows = not dims or dims[-1] == len(dims) - 1
        return self.move(item, lambda view: view.permute(dims), keeps_rows=keeps_rows, keeps_all=True)
