"""Where a value's elements lie in memory, and how reshaping, slicing and the like change that without moving them.

A dimension has a list of (size, stride) factors, outermost first, in place of one stride. Merged heads, repeated keys
and an upsampled image are then all views, where torch would have to copy.

A size, stride or offset may be a polynomial in the program's symbols. Such a stride is always positive.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from accelshim.compiler.program.polynomial import divides, typical

Factors = tuple[tuple[int, int], ...]
CHANNELS_LAST = (0, 2, 3, 1)


class Role(enum.Enum):
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    SCRATCH = enum.auto()
    RESULT = enum.auto()  # returned by an op that runs on torch
    COPY = enum.auto()  # of a weight, in 8-bit integers, which may outlive the call
    LITERAL = enum.auto()
    COUNTER = enum.auto()  # no memory at all: element i is the number i


@dataclasses.dataclass(eq=False, slots=True)
class Buffer:
    dtype: torch.dtype
    numel: int
    role: Role = Role.SCRATCH
    values: Any = None  # a literal's, as a numpy array; or as a tuple, if some are known only at run time


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def coalesce(factors: Iterable[tuple[int, int]]) -> Factors:
    """The fewest factors that walk the same elements in the same order."""
    merged: list[tuple[int, int]] = []
    for size, stride in factors:
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    return tuple(merged)


def _extent(factors: Factors) -> int:
    return math.prod([size for size, _ in factors]) if factors else 1


class View(NamedTuple):
    """Offset and strides count elements. A method that returns None has met a case that no view can express."""

    buffer: Buffer
    offset: int
    dims: tuple[Factors, ...]

    @classmethod
    def strided(cls, buffer: Buffer, shape: Sequence[int], strides: Sequence[int]) -> View:
        return cls(buffer, 0, tuple(() if n == 1 else ((n, s),) for n, s in zip(shape, strides, strict=True)))

    @classmethod
    def dense(cls, buffer: Buffer, shape: Sequence[int], order: Sequence[int] | None = None) -> View:
        """`order` lists the dimensions from the outermost in memory; the default is row-major."""
        strides, step = [0] * len(shape), 1
        for dim in reversed(order or range(len(shape))):
            strides[dim] = step
            step *= shape[dim]
        return cls.strided(buffer, shape, strides)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([factors[0][0] if len(factors) == 1 else _extent(factors) for factors in self.dims])

    @property
    def strides(self) -> tuple[int, ...]:
        """Each dimension's innermost stride, and 0 where its size is 1."""
        return tuple(factors[-1][1] if factors else 0 for factors in self.dims)

    @property
    def plain(self) -> bool:
        """Whether a torch tensor could have this layout."""
        simple = all(len(factors) == 1 and typical(factors[0][1]) >= 0 for factors in self.dims if factors)
        return simple and self.buffer.role is not Role.COUNTER

    @property
    def distinct(self) -> int:
        """How many elements are left when the repeats of a broadcast are not counted."""
        return math.prod(size for factors in self.dims for size, stride in factors if stride)

    @property
    def order(self) -> tuple[int, ...]:
        """The dimensions from the outermost in memory. Those that have no stride keep their positions."""
        strides = tuple(map(typical, self.strides))
        moving = iter(sorted((dim for dim, s in enumerate(strides) if s), key=lambda dim: -abs(strides[dim])))
        return tuple(next(moving) if stride else dim for dim, stride in enumerate(strides))

    @property
    def constant(self) -> Any:
        """The number that every element equals, or None."""
        literal = self.buffer.role is Role.LITERAL and self.distinct == 1 and type(self.offset) is int
        literal = literal and not isinstance(self.buffer.values, tuple)
        return self.buffer.values[self.offset].item() if literal else None

    def permute(self, dims: Sequence[int]) -> View:
        return View(self.buffer, self.offset, tuple(self.dims[dim] for dim in dims))

    def broadcast(self, shape: Sequence[int]) -> View:
        """Stretch the dimensions of size 1; a 0-d view takes any shape."""
        pairs = zip(self.dims or [()] * len(shape), shape, strict=True)
        return View(self.buffer, self.offset, tuple(factors or (((n, 0),) if n != 1 else ()) for factors, n in pairs))

    def repeat(self, counts: Sequence[int]) -> View:
        """Repeat each element `counts[dim]` times along every dimension."""
        dims = tuple(coalesce((*factors, (n, 0))) for factors, n in zip(self.dims, counts, strict=True))
        return View(self.buffer, self.offset, dims)

    def flip(self, dims: Sequence[int]) -> View:
        offset = self.offset + sum((size - 1) * stride for dim in dims for size, stride in self.dims[dim])
        flipped = (tuple((n, -s) for n, s in f) if dim in dims else f for dim, f in enumerate(self.dims))
        return View(self.buffer, offset, tuple(flipped))

    def reshape(self, shape: Sequence[int]) -> View | None:
        left = list(coalesce(factor for factors in self.dims for factor in factors))
        dims = []
        for wanted in reversed(shape):
            taken: Factors = ()
            while wanted not in (0, 1):
                size, stride = left.pop() if left else (1, 1)
                if not left or divides(wanted, size):  # the last factor must hold all that is still wanted
                    left += [(size // wanted, stride * wanted)] * (size != wanted)
                    size = wanted
                elif not divides(size, wanted):
                    return None
                taken = ((size, stride), *taken)
                wanted //= size
            dims.append(taken)
        return View(self.buffer, self.offset, tuple(reversed(dims)))

    def slice(self, dim: int, start: int, count: int, step: int = 1) -> View | None:
        if not self.dims[dim]:
            return self
        (_, stride), inner = self.dims[dim][0], self.dims[dim][1:]
        block = _extent(inner)
        if inner and (step != 1 or not divides(block, start) or not divides(block, count)):
            return None
        factors = coalesce(((count // block, stride * step), *inner))
        dims = (*self.dims[:dim], factors, *self.dims[dim + 1 :])
        return View(self.buffer, self.offset + start // block * stride, dims)


class Axis(NamedTuple):
    """One loop of a nest that walks several views together."""

    size: int
    strides: tuple[int, ...]


def common_axes(views: Sequence[View], dims: Iterable[int]) -> list[Axis] | None:
    """Axes, outermost first, that walk `dims` of these views of one shape; None if their factors do not nest."""
    axes: list[Axis] = []
    for dim in dims:
        stacks = [list(view.dims[dim]) for view in views]
        found = []
        while any(stacks):
            # The shapes are equal, so a view's outermost factor holds all that is left, even if that cannot be seen.
            inner = [stack[-1][0] for stack in stacks if len(stack) > 1] or [next(filter(None, stacks))[0][0]]
            size, is_last = min(inner, key=typical), max(map(len, stacks)) == 1
            if not all(size == whole or divides(size, whole) for whole in inner):
                return None
            strides = []
            for stack in stacks:
                whole, stride = stack.pop() if stack else (size, 0)
                if whole != size and not is_last:
                    stack.append((whole // size, stride * size))
                strides.append(stride)
            found.append(Axis(size, tuple(strides)))
        axes += reversed(found)
    return axes


def merge_axes(axes: Iterable[Axis]) -> list[Axis]:
    """Join the neighbours that every view walks without a jump."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and all(outer == axis.size * s for outer, s in zip(merged[-1].strides, axis.strides, strict=True)):
            axis = Axis(merged.pop().size * axis.size, axis.strides)
        merged.append(axis)
    return merged
