"""The builder that the rules write to.

A value of the padded program holds the true one in its first positions along each dimension. The rest is padding, and
may hold anything. A rule must give the right true part whatever that is.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from accelshim.base.errors import CompileError
from accelshim.compiler.padding.buckets import Bucket
from accelshim.compiler.program import Op, Size, Sym, Value
from accelshim.compiler.program.builder import Builder
from accelshim.devices.record import Device


class NotProvenError(CompileError):
    """Padding might change this program's results. It has to run at its true sizes."""


def not_proven(op: Op, reason: str) -> NotProvenError:
    name = op.attrs["op"] if op.kind == "call" else op.kind
    return NotProvenError(f"padding is not proven harmless for {name}{op.origin.at}: {reason}")


def total(*sizes: Size) -> Size:
    if any(isinstance(size, Sym) for size in sizes):
        return Sym(" + ".join(f"({size})" for size in sizes if size != 0))
    return sum(size for size in sizes if isinstance(size, int))


def product(sizes: Sequence[Size]) -> Sym:
    return Sym(" * ".join(f"({size})" for size in sizes) or "1")


class Padder(Builder):
    """A *true* value, size or shape is one of the symbolic program. Any other is of the padded one."""

    def __init__(self, bucket: Bucket, device: Device) -> None:
        super().__init__()
        self.bucket = bucket
        self.integer = device.narrowed(torch.int64)  # for arithmetic on positions
        self.values: dict[int, Value] = {}  # by the id of the true value
        # A run-time number that meets half-precision values, in float32: eager does not round it first.
        self.unrounded: dict[int, Value] = {}
        # The expressions that are read at run time, by the dtype of the input that holds them.
        self.numbers: dict[torch.dtype, list[str]] = {}
        self._tables: dict[torch.dtype, Value] = {}
        self._real = device.narrowed(torch.float64)

    def declare_numbers(self, counts: dict[torch.dtype, int]) -> None:
        """Add the inputs that hold the run-time numbers."""
        self._tables = {dtype: self.input(dtype, [count]) for dtype, count in counts.items()}

    def number(self, size: Any, dtype: torch.dtype | None = None) -> Value:
        """A true size or expression, as a 0-d value."""
        dtype = dtype or self.integer
        if not self.bucket.varies(size):
            return self.constant(self.bucket.fixed(size), dtype)
        stored = self._real if dtype.is_floating_point else self.integer
        exprs = self.numbers.setdefault(stored, [])
        if size.expr not in exprs:
            exprs.append(size.expr)
        if stored not in self._tables:  # the run that only counts them
            return self.constant(0, dtype)
        return self.cast(self.reshape(self.slice(self._tables[stored], 0, exprs.index(size.expr), 1), ()), dtype)

    def padded(self, true: Value, shape: Sequence[int] | None = None) -> Value:
        """The value for `true`. Dimensions that torch's guards make equal may have other capacities, hence `shape`."""
        x = self.values[true.id]
        return x if shape is None else self.fit(x, shape)

    def fit(self, x: Value, shape: Sequence[int]) -> Value:
        """`x` with more padding or less. `shape` must hold its true part."""
        for dim, size in enumerate(shape):
            x = self.slice(x, dim, 0, min(size, x.shape[dim]))
        return self.pad(x, [0] * len(shape), [new - old for new, old in zip(shape, x.shape, strict=True)])

    def steps(self, size: int, dim: int = 0, rank: int = 1) -> Value:
        """0, 1, 2, ... along `dim` of a tensor of this rank."""
        return self.along(self.iota(size, self.integer), dim, rank)

    def inside(self, shape: Sequence[int], true: Sequence[Size], dims: Iterable[int]) -> Value | None:
        """Whether each position is short of the true size along all of `dims`; None if none of them is padded."""
        mask = None
        for dim in dims:
            if self.bucket.is_padded(true[dim]):
                here = self.binary("lt", self.steps(shape[dim], dim, len(shape)), self.number(true[dim]))
                mask = here if mask is None else self.binary("bitwise_and", mask, here)
        return mask

    def masked(self, x: Value, true: Sequence[Size], fill: Any, dims: Iterable[int] | None = None) -> Value:
        """`x` with `fill` in its padding along `dims`, or along all."""
        mask = self.inside(x.shape, true, range(len(true)) if dims is None else dims)
        return x if mask is None else self.where(mask, x, fill)

    def take(self, x: Value, dim: int, positions: Value) -> Value:
        """The elements at these 1-d positions along `dim`. One that is out of bounds gives the nearest."""
        positions = self.binary("minimum", self.binary("maximum", positions, 0), x.shape[dim] - 1)
        return self.index(x, [positions], dim, wrap=True)


def resized(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])
