"""Rules for the ops that move elements. Each takes the builder, the op and its result's padded shape."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from accelshim.compiler.padding.padder import Padder, not_proven, product, resized, total
from accelshim.compiler.program import Op, Size, Sym, Value

Shape = tuple[int, ...]


def permute(b: Padder, op: Op, shape: Shape) -> Value:
    return b.permute(b.padded(op.operands[0]), op.attrs["dims"])


def broadcast(b: Padder, op: Op, shape: Shape) -> Value:
    (x,), (result,) = op.operands, op.results
    stretched = [old != new and _is_one(b, old) for old, new in zip(x.shape, result.shape, strict=True)]
    return b.broadcast(b.padded(x, [1 if one else size for one, size in zip(stretched, shape, strict=True)]), shape)


def _is_one(b: Padder, size: Size) -> bool:
    return b.bucket.fact(f"({size}) == 1") if isinstance(size, Sym) else size == 1


def reshape(b: Padder, op: Op, shape: Shape) -> Value:
    """Reshapes each group of dimensions that holds the same elements before and after, from the last to the first."""
    x = b.padded(op.operands[0])
    old, new = op.operands[0].shape, op.results[0].shape
    x = b.fit(x, [1 if _is_one(b, size) else capacity for size, capacity in zip(old, x.shape, strict=True)])
    sources, targets = ([size for size in sizes if not _is_one(b, size)] for sizes in (old, new))
    x = b.reshape(x, b.bucket.shape(sources))
    for (i, j), (end_i, end_j) in reversed(list(itertools.pairwise(_group_ends(b, sources, targets)))):
        x = _regroup(b, x, i, sources[i:end_i], targets[j:end_j])
    return b.reshape(x, [1 if _is_one(b, size) else capacity for size, capacity in zip(new, shape, strict=True)])


def _group_ends(b: Padder, sources: Sequence[Size], targets: Sequence[Size]) -> list[tuple[int, int]]:
    ends, i, j = [(0, 0)], 1, 1
    while i <= len(sources) and j <= len(targets):
        left, right = product(sources[ends[-1][0] : i]), product(targets[ends[-1][1] : j])
        order = b.bucket.fact(f"({left} > {right}) - ({left} < {right})")
        if order == 0:
            ends.append((i, j))
        i, j = i + (order <= 0), j + (order >= 0)
    return ends


def _regroup(b: Padder, x: Value, axis: int, sources: Sequence[Size], targets: Sequence[Size]) -> Value:
    old, new = b.bucket.shape(sources), b.bucket.shape(targets)
    before, after = x.shape[:axis], x.shape[axis + len(old) :]
    if not any(map(b.bucket.is_padded, (*sources[1:], *targets[1:]))):  # all the padding follows all the elements
        old_row, new_row = math.prod(old[1:]), math.prod(new[1:])
        unit = math.lcm(old_row, new_row)
        count = -(-math.prod(new) // unit) * unit
        x = b.reshape(b.fit(x, resized(x.shape, axis, count // old_row)), (*before, count // new_row, *new[1:], *after))
        return b.fit(x, (*before, *new, *after))
    # There is padding among the elements, so each is fetched from where it lies. The remainders keep all in bounds.
    offsets = [b.mul(b.steps(size, d, len(new)), b.number(product(targets[d + 1 :]))) for d, size in enumerate(new)]
    flat = functools.reduce(b.add, offsets)
    rows = [b.binary("floor_divide", flat, b.number(product(sources[d + 1 :]))) for d in range(len(old))]
    indices = [b.binary("remainder", row, b.number(size)) for row, size in zip(rows, sources, strict=True)]
    return b.index(x, indices, axis, wrap=True)


def slice_(b: Padder, op: Op, shape: Shape) -> Value:
    dim, start, step = op.attrs["dim"], op.attrs["start"], _step(b, op)
    x = b.padded(op.operands[0])
    if b.bucket.varies(start):
        return b.take(x, dim, b.add(b.mul(b.steps(shape[dim]), step), b.number(start)))
    start = b.bucket.fixed(start)
    return b.slice(x, dim, start, min(shape[dim], len(range(start, x.shape[dim], step))), step)


def _step(b: Padder, op: Op) -> int:
    if b.bucket.varies(op.attrs["step"]):
        raise not_proven(op, "its step depends on a padded size")
    return b.bucket.fixed(op.attrs["step"])


def flip(b: Padder, op: Op, shape: Shape) -> Value:
    (true,) = op.operands
    x, padded = b.padded(true), [dim for dim in op.attrs["dims"] if b.bucket.is_padded(true.shape[dim])]
    for dim in padded:
        x = b.take(x, dim, b.sub(b.number(total(true.shape[dim], -1)), b.steps(x.shape[dim])))
    return b.flip(x, set(op.attrs["dims"]) - set(padded))


def _moved(b: Padder, x: Value, dim: int, start: Size, size: int, step: int = 1) -> Value:
    """A value of this size along `dim` that has the elements of `x` at start, start + step, ..."""
    if x.shape[dim] == 1:
        return b.broadcast(x, resized(x.shape, dim, size))
    if step == 1 and not b.bucket.varies(start):
        none = [0] * len(x.shape)
        return b.fit(b.pad(x, resized(none, dim, b.bucket.fixed(start)), none), resized(x.shape, dim, size))
    offsets = b.sub(b.steps(size), b.number(start))
    return b.take(x, dim, offsets if step == 1 else b.binary("floor_divide", offsets, step))


def _within(b: Padder, shape: Shape, dim: int, start: Size, count: Size, step: int = 1) -> Value:
    """Whether each position along `dim` is in the slice of `count` elements."""
    offsets = b.sub(b.steps(shape[dim], dim, len(shape)), b.number(start))
    mask = b.binary("bitwise_and", b.binary("ge", offsets, 0), b.binary("lt", offsets, b.mul(b.number(count), step)))
    return mask if step == 1 else b.binary("bitwise_and", mask, b.binary("eq", b.binary("remainder", offsets, step), 0))


def cat(b: Padder, op: Op, shape: Shape) -> Value:
    dim = op.attrs["dim"]
    trues = [part for part in op.operands if b.bucket.capacity(part.shape[dim])]
    parts = [b.padded(part, resized(shape, dim, b.bucket.capacity(part.shape[dim]))) for part in trues]
    if not any(b.bucket.is_padded(part.shape[dim]) for part in trues[:-1]):
        return b.cat(parts, dim)
    result = b.fit(parts[0], shape)
    for count, part in enumerate(parts[1:], 1):
        start = total(*(true.shape[dim] for true in trues[:count]))
        reached = b.binary("ge", b.steps(shape[dim], dim, len(shape)), b.number(start))
        result = b.where(reached, _moved(b, part, dim, start, shape[dim]), result)
    return result


def update_slice(b: Padder, op: Op, shape: Shape) -> Value:
    (x, true), dim, start, step = op.operands, op.attrs["dim"], op.attrs["start"], _step(b, op)
    count = true.shape[dim]
    source = b.padded(true, resized(shape, dim, b.bucket.capacity(count)))
    if not source.shape[dim]:
        return b.padded(x)
    if not b.bucket.varies((start, count)):
        return b.update_slice(b.padded(x, shape), source, dim, b.bucket.fixed(start), step)
    moved = _moved(b, source, dim, start, shape[dim], step)
    return b.where(_within(b, shape, dim, start, count, step), moved, b.padded(x, shape))


def pad(b: Padder, op: Op, shape: Shape) -> Value:
    (true,) = op.operands
    x, value = b.padded(true), b.number(op.attrs["value"], true.dtype)
    if 0 in x.shape:
        return b.broadcast(value, shape)
    for dim, (low, high) in enumerate(zip(op.attrs["low"], op.attrs["high"], strict=True)):
        if (low, high) != (0, 0):
            x = b.where(_within(b, shape, dim, low, true.shape[dim]), _moved(b, x, dim, low, shape[dim]), value)
    return x


def _indices(b: Padder, op: Op, trues: Sequence[Value], addressed: Sequence[Size]) -> list[Value]:
    """Of one shape. One that is outside a padded dimension's true range is put out of bounds, so it stays an error."""
    shared, indices = b.bucket.shape(trues[0].shape), []
    for true, size in zip(trues, addressed, strict=True):
        index = b.padded(true, shared)
        if b.bucket.is_padded(size):
            index, length = b.cast(index, b.integer), b.number(size)
            if op.attrs["wrap"]:
                index = b.where(b.binary("lt", index, 0), b.add(index, length), index)
            valid = b.binary("bitwise_and", b.binary("ge", index, 0), b.binary("lt", index, length))
            index = b.where(valid, index, b.bucket.capacity(size))
        indices.append(index)
    return indices


def index(b: Padder, op: Op, shape: Shape) -> Value:
    (x, *trues), axis = op.operands, op.attrs["axis"]
    indices = _indices(b, op, trues, x.shape[axis : axis + len(trues)])
    return b.index(b.padded(x), [b.masked(each, trues[0].shape, 0) for each in indices], axis, op.attrs["wrap"])


def index_put(b: Padder, op: Op, shape: Shape) -> Value:
    """A padded write adds nothing, or else repeats the last true write along its dimension."""
    (true, true_values, *trues), axis = op.operands, op.attrs["axis"]
    x, written = b.padded(true), trues[0].shape
    indices = _indices(b, op, trues, true.shape[axis : axis + len(trues)])
    values = b.padded(true_values, (*x.shape[:axis], *indices[0].shape, *x.shape[axis + len(trues) :]))
    if op.attrs["accumulate"]:
        indices = [b.masked(each, written, 0) for each in indices]
        values = b.masked(values, (*(1,) * axis, *written), -0.0, range(axis, axis + len(written)))
    else:
        for dim, size in enumerate(written):
            if b.bucket.is_padded(size):
                repeated = b.binary("minimum", b.steps(indices[0].shape[dim]), b.number(total(size, -1)))
                indices, values = (
                    [b.take(each, dim, repeated) for each in indices],
                    b.take(values, axis + dim, repeated),
                )
    return b.index_put(x, values, indices, axis, op.attrs["wrap"], op.attrs["accumulate"])
