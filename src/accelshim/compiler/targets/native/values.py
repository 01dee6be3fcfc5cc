"""What the planner holds for a value: memory, or work that has not been given a place to write to yet.

Work is put off for as long as a value has one reader. That is all there is to fusion: the reader takes the work over,
or tells it where to write.
"""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from accelshim.compiler.targets.native.views import Buffer, Role, View, coalesce, common_axes, inverse

if TYPE_CHECKING:
    from accelshim.compiler.targets.native.schedule import Schedule

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, *HALVES)
ROW_OPS = ("layer_norm", "rms_norm", "softmax", "rotate_halves", "rotate_pairs")


class Kind(enum.IntEnum):
    """What a loop computes in; `as_kind` in loop.h. A bool is a float that is 0 or 1."""

    FLOAT = 0
    DOUBLE = 1
    INTEGER = 2


def kind_of(dtype: torch.dtype) -> Kind:
    if dtype in FLOATS or dtype is torch.bool:
        return Kind.FLOAT
    return Kind.DOUBLE if dtype is torch.float64 else Kind.INTEGER


def storage_of(dtype: torch.dtype) -> torch.dtype:
    """What an intermediate of this type is kept in."""
    return torch.float32 if dtype in HALVES else dtype


def literal(values: object, dtype: torch.dtype, shape: tuple[int, ...]) -> View:
    stored = storage_of(dtype)
    with np.errstate(all="ignore"):
        array = np.array(values).reshape(-1).astype(str(stored).removeprefix("torch."))
    return View.dense(Buffer(stored, array.size, Role.LITERAL, array), shape)


def filled(value: object, dtype: torch.dtype, shape: tuple[int, ...]) -> View:
    return literal(value, dtype, ()).broadcast(shape)


class Expression(NamedTuple):
    """Elementwise work, and work along the last dimension (ROW_OPS), on views that all have the result's shape."""

    op: str
    dtype: torch.dtype
    operands: tuple[Expression | View, ...]
    size: int  # nodes and leaves
    by_rows: bool

    @classmethod
    def of(cls, op: str, dtype: torch.dtype, *operands: Expression | View) -> Expression:
        inner = [operand for operand in operands if isinstance(operand, Expression)]
        size = 1 + len(operands) + sum(operand.size - 1 for operand in inner)
        return cls(op, dtype, operands, size, op in ROW_OPS or any(operand.by_rows for operand in inner))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.operands[0].shape


Term = Expression | View


def dtype_of(term: Term) -> torch.dtype:
    return term.buffer.dtype if isinstance(term, View) else term.dtype


def leaves(term: Term) -> Iterator[View]:
    if isinstance(term, View):
        yield term
    else:
        for operand in term.operands:
            yield from leaves(operand)


def nodes(term: Term) -> Iterator[Expression]:
    """The ops in `term`, each after those that it reads."""
    if isinstance(term, Expression):
        for operand in term.operands:
            yield from nodes(operand)
        yield term


def map_leaves(term: Term, change: Callable[[View], View | None]) -> Term | None:
    """`term` on changed views, or None if one of them cannot be changed."""
    if isinstance(term, View):
        return change(term)
    operands = []
    for operand in term.operands:
        if (changed := map_leaves(operand, change)) is None:
            return None
        operands.append(changed)
    return Expression(term.op, term.dtype, tuple(operands), term.size, term.by_rows)


class Producer(abc.ABC):
    """Steps that can write their result to any place that suits them."""

    @abc.abstractmethod
    def write(self, schedule: Schedule, out: View) -> bool:
        """Add the steps and return True, or add nothing and return False. A dense `out` in home order must do."""


class Deferred(NamedTuple):
    """A producer's result. `home` is where it goes unless a reader has a better place; `view` is `home` reshaped."""

    producer: Producer
    home: View
    view: View

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    def align(self, other: View) -> View | None:
        """`other`, which has our shape, taken back through the reshapes to the shape that the producer knows."""
        if self.view == self.home:
            return other
        axes = common_axes((self.view, other), range(len(other.dims)))
        if axes is None:
            return None
        axes.sort(key=lambda axis: -axis.strides[0])
        flat = View(other.buffer, other.offset, (coalesce((axis.size, axis.strides[1]) for axis in axes),))
        order, shape = self.home.order, self.home.shape
        ordered = flat.reshape([shape[dim] for dim in order])
        return ordered and ordered.permute(inverse(order))


Item = Expression | View | Deferred


def memory_order(item: Item) -> tuple[int, ...]:
    """The layout that costs the least to write: that of the largest thing read, and of ours rather than an input."""
    if isinstance(item, Deferred):
        return item.view.order
    order = max(leaves(item), key=lambda view: (view.distinct, view.buffer.role is Role.SCRATCH)).order
    if isinstance(item, Expression) and item.by_rows:
        last = len(order) - 1
        return (*(dim for dim in order if dim != last), last)
    return order
