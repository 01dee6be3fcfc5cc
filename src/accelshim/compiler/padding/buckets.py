"""Chooses the padded size, or capacity, of each dimension of a program.

A symbol is rounded up to 16, 64, 256, and from there to a power of two. A dimension's capacity is its expression at
those rounded symbols, so `batch*n` and `n + 1` bring no buckets of their own.

A program that appends to one of its inputs, as a decode step does to its cache, is called again with what it returned.
There the old length and the new one share a bucket of at least 256, so that an output fits the next call as it is.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from accelshim.compiler.program import Op, Program, Size, Sym
from accelshim.compiler.program.expression import evaluate, parse

_SHORT_BUCKETS = (16, 64)
_FIRST_LONG_BUCKET = 256


def short_bucket(size: int) -> int:
    return next((bucket for bucket in _SHORT_BUCKETS if size <= bucket), long_bucket(size))


def long_bucket(size: int) -> int:
    return max(_FIRST_LONG_BUCKET, 1 << (size - 1).bit_length())


def symbols_in(sizes: Iterable[Any]) -> set[str]:
    return {name for size in sizes if isinstance(size, Sym) for name in parse(size.expr).co_names}


def batch_symbols(program: Program) -> set[str]:
    """The symbols that size the first dimension of an input with several."""
    return symbols_in(item.value.shape[0] for item in program.inputs if len(item.value.shape) > 1)


def appends(program: Program) -> list[Op]:
    """The `cat` ops that lengthen an input along a symbolic dimension."""
    inputs = {item.value.id for item in program.inputs}
    cats = (op for op in program.ops if op.kind == "cat" and op.operands[0].id in inputs)
    return [op for op in cats if isinstance(op.operands[0].shape[op.attrs["dim"]], Sym)]


class Buckets:
    """The capacities of one program's dimensions, as a function of its true sizes.

    The symbols in `exact` are not padded, nor are those of an input that the program writes to.
    """

    def __init__(self, program: Program, exact: Collection[str]) -> None:
        symbols, written = set(program.symbols), {target.id for target, _ in program.updates}
        updated = [item for item in program.inputs if item.value.id in written]
        fixed = symbols_in(size for item in updated for size in (*item.value.shape, *item.strides))
        self.varying = symbols - fixed - set(exact)
        values = [*(item.value for item in program.inputs), *(result for op in program.ops for result in op.results)]
        dims = {size for value in values for size in value.shape if isinstance(size, Sym)}
        self.exprs = sorted(size.expr for size in dims)
        self._names = [symbols_in([Sym(expr)]) & self.varying for expr in self.exprs]
        self._used = set().union(*self._names)

        cats = [(op, op.attrs["dim"]) for op in appends(program)]
        cats = [(op, dim) for op, dim in cats if self.varies(op.operands[0].shape[dim])]
        self._cached = symbols_in(op.operands[0].shape[dim] for op, dim in cats)
        self._appended = symbols_in(part.shape[dim] for op, dim in cats for part in op.operands[1:]) & self.varying
        self._lengthened = {op.results[0].shape[dim].expr for op, dim in cats}
        # Such as an encoder's output, which an earlier program has returned in a short bucket.
        floats = (item.value for item in program.inputs if item.value.dtype.is_floating_point)
        self._carried = symbols_in(size for value in floats for size in value.shape)

    def varies(self, item: Any) -> bool:
        """Whether this size or attribute may differ between two calls in one bucket."""
        if isinstance(item, tuple):
            return any(map(self.varies, item))
        return isinstance(item, Sym) and not self.varying.isdisjoint(parse(item.expr).co_names)

    def capacities(self, scope: Mapping[str, int]) -> tuple[int, ...]:
        """One for each of `exprs`, and none below the true size. An empty dimension stays empty."""
        lengths = sorted(evaluate(expr, scope) for expr in self._lengthened)
        long = self._long_symbols(scope) if lengths else set()
        rounded = {**scope, **{name: short_bucket(scope[name]) for name in self._used - long}}
        capacities = []
        for expr, names in zip(self.exprs, self._names, strict=True):
            size = capacity = evaluate(expr, scope)
            if size and not names.isdisjoint(long):
                capacity = long_bucket(next((length for length in lengths if length >= size), size))
            elif size and names:
                capacity = evaluate(expr, rounded)
            capacities.append(capacity if capacity >= size else short_bucket(size))
        return tuple(capacities)

    def _long_symbols(self, scope: Mapping[str, int]) -> set[str]:
        """All but the number of new tokens, which a joined program may have under several names."""
        new = {scope[name] for name in self._appended}
        return self._cached | {name for name in self._used - self._carried if scope[name] not in new}


class Bucket:
    """One set of capacities, seen from the true sizes of one call.

    `facts` holds every expression whose value was asked for. What is made from them serves each call that has the same
    capacities and the same facts.
    """

    def __init__(self, buckets: Buckets, scope: Mapping[str, int], capacities: Sequence[int]) -> None:
        self.varies = buckets.varies
        self.facts: dict[str, Any] = {}
        self._scope = scope
        self._capacities = dict(zip(buckets.exprs, capacities, strict=True))

    def fact(self, expr: str) -> Any:
        if expr not in self.facts:
            self.facts[expr] = evaluate(expr, self._scope)
        return self.facts[expr]

    def fixed(self, item: Any) -> Any:
        """An attribute, with its values in place of its expressions."""
        if isinstance(item, tuple):
            return tuple(map(self.fixed, item))
        return self.fact(item.expr) if isinstance(item, Sym) else item

    def capacity(self, size: Size) -> int:
        return self._capacities[size.expr] if isinstance(size, Sym) else size

    def shape(self, shape: Iterable[Size]) -> tuple[int, ...]:
        return tuple(map(self.capacity, shape))

    def is_padded(self, size: Size) -> bool:
        return isinstance(size, Sym) and self.varies(size) and self.capacity(size) > 0
