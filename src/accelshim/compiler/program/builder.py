"""Writes programs: infers shapes, broadcasts, folds what does nothing, and shares what is computed twice.

Sizes are ints or, while a graph is being lowered, torch's `SymInt`s; `finish` turns those into `Sym`s.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from accelshim.compiler.program.ir import Input, Op, Origin, Output, Program, Value
from accelshim.compiler.program.ops import COMPARISONS
from accelshim.compiler.program.sizes import SYMBOLIC, broadcast_shapes, dense_strides, identity, plain, same

Shape = Sequence[Any]
_ONES = identity((1, 1.0))


class Builder:
    """Each method adds the op of its name (see `ops.py`). Dimensions may be negative. No method promotes types."""

    def __init__(self) -> None:
        self.origin = Origin()  # given to every op added from now on
        self._inputs: list[Input] = []
        self._ops: list[Op] = []
        self._count = 0
        self._known: dict[Any, Value] = {}
        self._producers: dict[int, Op] = {}

    def input(self, dtype: torch.dtype, shape: Shape, strides: Shape | None = None, host: bool = False) -> Value:
        value = self._value(dtype, shape)
        self._inputs.append(Input(value, dense_strides(shape) if strides is None else tuple(strides), host))
        return value

    def emit(self, kind: str, operands: Sequence[Value], dtype: torch.dtype, shape: Shape, **attrs: Any) -> Value:
        """Add an op with one result exactly as given, unless an equal one is there already."""
        key = (kind, tuple(x.id for x in operands), dtype, identity(shape), identity(sorted(attrs.items())))
        if key not in self._known:
            (self._known[key],) = self.append(kind, operands, attrs, [(dtype, shape)])
        return self._known[key]

    def append(
        self, kind: str, operands: Sequence[Value], attrs: Mapping[str, Any], types: Iterable[tuple[torch.dtype, Shape]]
    ) -> tuple[Value, ...]:
        """Add an op that is never shared, with a result for each (dtype, shape)."""
        op = Op(kind, tuple(operands), attrs, tuple(self._value(*pair) for pair in types), self.origin)
        self._ops.append(op)
        self._producers.update((result.id, op) for result in op.results)
        return op.results

    def producer(self, value: Value, kind: str) -> Op | None:
        """The op that gave `value`, if it is of this kind."""
        op = self._producers.get(value.id)
        return op if op is not None and op.kind == kind else None

    def constant(self, value: Any, dtype: torch.dtype) -> Value:
        if not isinstance(value := plain(value), SYMBOLIC):
            value = float(value) if dtype.is_floating_point else bool(value) if dtype == torch.bool else int(value)
        return self.emit("constant", (), dtype, (), value=value)

    def full(self, shape: Shape, value: Any, dtype: torch.dtype) -> Value:
        return self.broadcast(self.constant(value, dtype), shape)

    def iota(self, size: Any, dtype: torch.dtype = torch.int64) -> Value:
        return self.emit("iota", (), dtype, (size,))

    def positions(self, shape: Shape, dim: int) -> Value:
        """Each element's index along `dim`."""
        return self.broadcast(self.along(self.iota(shape[dim]), dim, len(shape)), shape)

    def along(self, vector: Value, dim: int, rank: int) -> Value:
        """A 1-d value, reshaped to lie along `dim` of a tensor of this rank."""
        return self.reshape(vector, [vector.shape[0] if d == dim % rank else 1 for d in range(rank)])

    def unary(self, kind: str, x: Value) -> Value:
        return self.emit(kind, (x,), x.dtype, x.shape)

    def binary(self, kind: str, a: Any, b: Any) -> Value:
        """Also for comparisons. The operands are broadcast, and one of them may be a number."""
        a, b = self._paired(a, b)
        if (
            kind in ("mul", "div")
            and (known := self.producer(b, "constant"))
            and identity(known.attrs["value"]) in _ONES
        ):
            return a
        return self._elementwise(kind, (a, b), torch.bool if kind in COMPARISONS else a.dtype)

    def add(self, a: Any, b: Any) -> Value:
        return self.binary("add", a, b)

    def sub(self, a: Any, b: Any) -> Value:
        return self.binary("sub", a, b)

    def mul(self, a: Any, b: Any) -> Value:
        return self.binary("mul", a, b)

    def div(self, a: Any, b: Any) -> Value:
        return self.binary("div", a, b)

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        a, b = self._paired(a, b)
        return self._elementwise("where", (condition, a, b), a.dtype)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        return x if x.dtype == dtype else self.emit("cast", (x,), dtype, x.shape)

    def widen(self, x: Value) -> Value:
        """`x` in float32 if it is a narrower float, for a formula of several steps that must round only once."""
        return self.cast(x, torch.float32) if x.dtype.is_floating_point and x.dtype.itemsize < 4 else x

    def reshape(self, x: Value, shape: Shape) -> Value:
        if inner := self.producer(x, "reshape"):
            x = inner.operands[0]
        return x if same(x.shape, shape) else self.emit("reshape", (x,), x.dtype, shape)

    def permute(self, x: Value, dims: Iterable[int]) -> Value:
        order = tuple(dim % len(x.shape) for dim in dims)
        if inner := self.producer(x, "permute"):
            x, order = inner.operands[0], tuple(inner.attrs["dims"][dim] for dim in order)
        if order == tuple(range(len(order))):
            return x
        return self.emit("permute", (x,), x.dtype, [x.shape[dim] for dim in order], dims=order)

    def transpose(self, x: Value, first: int = -2, second: int = -1) -> Value:
        dims = list(range(len(x.shape)))
        dims[first], dims[second] = dims[second], dims[first]
        return self.permute(x, dims)

    def broadcast(self, x: Value, shape: Shape) -> Value:
        """Adds leading dimensions too."""
        if same(x.shape, shape):
            return x
        if inner := self.producer(x, "broadcast"):
            x = inner.operands[0]
        x = self.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
        return x if same(x.shape, shape) else self.emit("broadcast", (x,), x.dtype, shape)

    def slice(self, x: Value, dim: int, start: Any, size: Any, step: Any = 1) -> Value:
        """`size` elements along `dim`."""
        dim %= len(x.shape)
        if same(size, x.shape[dim]):
            return x
        if update := self._update_at(x, dim, start, size, step):
            return update.operands[1]
        shape = (*x.shape[:dim], size, *x.shape[dim + 1 :])
        return self.emit("slice", (x,), x.dtype, shape, dim=dim, start=plain(start), step=plain(step))

    def flip(self, x: Value, dims: Iterable[int]) -> Value:
        order = tuple(sorted(dim % len(x.shape) for dim in dims)) if x.shape else ()
        return self.emit("flip", (x,), x.dtype, x.shape, dims=order) if order else x

    def cat(self, parts: Sequence[Value], dim: int) -> Value:
        dim %= len(parts[0].shape)
        parts = [part for part in parts if not same(part.shape[dim], 0)] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        shape = (*parts[0].shape[:dim], sum(part.shape[dim] for part in parts), *parts[0].shape[dim + 1 :])
        return self.emit("cat", parts, parts[0].dtype, shape, dim=dim)

    def update_slice(self, x: Value, source: Value, dim: int, start: Any, step: Any = 1) -> Value:
        dim %= len(x.shape)
        if same(source.shape[dim], x.shape[dim]):
            return source
        if same(source.shape[dim], 0):
            return x
        if update := self._update_at(x, dim, start, source.shape[dim], step):  # `x[i] += y` writes twice
            x = update.operands[0]
        return self.emit("update_slice", (x, source), x.dtype, x.shape, dim=dim, start=plain(start), step=plain(step))

    def _update_at(self, x: Value, dim: int, *place: Any) -> Op | None:
        """The op that gave `x` by writing the slice of just this start, size and step."""
        if (op := self.producer(x, "update_slice")) and op.attrs["dim"] == dim and op.operands[1].dtype is x.dtype:
            return (
                op if all(map(same, place, (op.attrs["start"], op.operands[1].shape[dim], op.attrs["step"]))) else None
            )
        return None

    def pad(self, x: Value, low: Shape, high: Shape, value: Any = 0) -> Value:
        shape = [before + size + after for before, size, after in zip(low, x.shape, high, strict=True)]
        if same(shape, x.shape):
            return x
        return self.emit("pad", (x,), x.dtype, shape, low=tuple(low), high=tuple(high), value=value)

    def reduce(self, how: str, x: Value, dims: Iterable[int]) -> Value:
        order = tuple(sorted(dim % len(x.shape) for dim in dims)) if x.shape else ()
        finds = how.startswith("arg")
        if not order:
            return self.full(x.shape, 0, torch.int64) if finds else x
        shape = [1 if dim in order else size for dim, size in enumerate(x.shape)]
        return self.emit("reduce", (x,), torch.int64 if finds else x.dtype, shape, how=how, dims=order)

    def mean(self, x: Value, dims: Sequence[int]) -> Value:
        count = math.prod(x.shape[dim] for dim in dims) if x.shape else 1
        return self.div(self.reduce("sum", x, dims), count)

    def index(self, x: Value, indices: Sequence[Value], axis: int, wrap: bool) -> Value:
        indices, shape = self._addressed(x, indices, axis)
        return self.emit("index", (x, *indices), x.dtype, shape, axis=axis, wrap=wrap)

    def index_put(
        self, x: Value, values: Value, indices: Sequence[Value], axis: int, wrap: bool, accumulate: bool = False
    ) -> Value:
        indices, shape = self._addressed(x, indices, axis)
        operands = (x, self.broadcast(values, shape), *indices)
        return self.emit("index_put", operands, x.dtype, x.shape, axis=axis, wrap=wrap, accumulate=accumulate)

    def matmul(self, a: Value, b: Value) -> Value:
        return self.emit("matmul", (a, b), a.dtype, (*a.shape[:-1], b.shape[-1]))

    def attention(self, query: Value, key: Value, value: Value, mask: Value | None, scale: Any, causal: bool) -> Value:
        """The mask is broadcast."""
        masks = () if mask is None else (self.broadcast(mask, (*query.shape[:-1], key.shape[-2])),)
        shape = (*query.shape[:-1], value.shape[-1])
        return self.emit("attention", (query, key, value, *masks), query.dtype, shape, scale=scale, causal=causal)

    def finish(
        self,
        outputs: Iterable[Value | Output],
        updates: Iterable[tuple[Value, Value]] = (),
        symbols: Iterable[str] = (),
        symbolic: Callable[[Any], Any] = plain,
    ) -> Program:
        """The program, without dead ops, numbered in order. A bare value is a row-major output.

        `symbolic` turns one of torch's symbolic numbers into a `Sym`.
        """
        results = [item if isinstance(item, Output) else Output(item, dense_strides(item.shape)) for item in outputs]
        changes = [(target, value) for target, value in updates if target.id != value.id]
        appends = {value.id: op for target, value in changes if (op := self._as_append(target, value))}
        live = {output.value.id for output in results} | {value.id for _, value in changes}
        kept = []
        for op in reversed(self._ops):
            op = appends.get(op.results[0].id, op) if op.results else op
            if op.kind == "call" or any(result.id in live for result in op.results):  # a call may draw random numbers
                live.update(operand.id for operand in op.operands)
                kept.append(op)
        renamed: dict[int, Value] = {}

        def final(item: Any) -> Any:
            if isinstance(item, Value):
                if item.id not in renamed:
                    renamed[item.id] = Value(len(renamed), item.dtype, final(item.shape))
                return renamed[item.id]
            if isinstance(item, tuple | list):
                return tuple(map(final, item))
            return symbolic(item) if isinstance(item, SYMBOLIC) else item

        inputs = tuple(Input(*final(item)) for item in self._inputs)
        ops = tuple(
            Op(op.kind, final(op.operands), {k: final(v) for k, v in op.attrs.items()}, final(op.results), op.origin)
            for op in reversed(kept)
        )
        return Program(inputs, ops, tuple(Output(*final(item)) for item in results), final(changes), tuple(symbols))

    def _as_append(self, target: Value, value: Value) -> Op | None:
        """If `value` is the start of `target` and then something new, as a cache is: the op that writes only that."""
        if (cat := self.producer(value, "cat")) is None or len(cat.operands) != 2:
            return None
        (old, new), dim = cat.operands, cat.attrs["dim"]
        start = self.producer(old, "slice")
        if (
            start is None
            or start.operands[0].id != target.id
            or not same([start.attrs[name] for name in ("dim", "start", "step")], (dim, 0, 1))
        ):
            return None
        return Op("update_slice", (target, new), {"dim": dim, "start": old.shape[dim], "step": 1}, (value,), cat.origin)

    def _value(self, dtype: torch.dtype, shape: Shape) -> Value:
        self._count += 1
        return Value(self._count - 1, dtype, tuple(map(plain, shape)))

    def _paired(self, a: Any, b: Any) -> tuple[Value, Value]:
        if not isinstance(a, Value):
            return self.constant(a, b.dtype), b
        return a, b if isinstance(b, Value) else self.constant(b, a.dtype)

    def _elementwise(self, kind: str, operands: Sequence[Value], dtype: torch.dtype) -> Value:
        shape = broadcast_shapes(*(x.shape for x in operands))
        return self.emit(kind, [self.broadcast(x, shape) if x.shape else x for x in operands], dtype, shape)

    def _addressed(self, x: Value, indices: Sequence[Value], axis: int) -> tuple[list[Value], Shape]:
        shared = broadcast_shapes(*(index.shape for index in indices))
        shape = (*x.shape[:axis], *shared, *x.shape[axis + len(indices) :])
        return [self.broadcast(index, shared) for index in indices], shape
