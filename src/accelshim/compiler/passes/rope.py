"""Rotary position embeddings.

Models take pairs apart and put them together with every view op there is. So no sequence of ops is matched: `_lanes`
replays whatever ops it finds on the positions of the last dimension, and the outcome is compared with a rotation.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.fx import GraphModule, Node

from accelshim.compiler import fused_ops
from accelshim.compiler.passes import match as m
from accelshim.compiler.passes.edit import Rewrite
from accelshim.compiler.passes.match import aten, shape, val
from accelshim.devices.record import Device

_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)
_PICKS = (aten.slice.Tensor, aten.select.int, operator.getitem, *_SPLITS)
_JOINS = (aten.cat.default, aten.stack.default)


def rope(graph: GraphModule, device: Device) -> int:
    """`x * cos + rotated(x) * sin`, the same written for each half of a pair, and a product of complex numbers."""
    fired = sum(map(_fuse_whole, m.nodes(graph, aten.add.Tensor)))
    fired += sum(map(_fuse_halves, m.nodes(graph, *_JOINS, aten.slice_scatter.default)))
    return fired + sum(map(_fuse_complex, m.nodes(graph, aten.view_as_real.default)))


def _lanes(node: Any, x: Node, lead: int) -> Any:
    """Where in `x` each element of `node` comes from, if `node` only moves and negates the dimensions after `lead`.

    The result is an array of the shape of those dimensions. It counts from 1, so that a sign can mark a negation.
    """
    if not m.is_tensor(node) or not m.same_shape(shape(node)[:lead], shape(x)[:lead]):
        return None
    tail = shape(node)[lead:]
    if not all(isinstance(size, int) for size in tail):
        return None
    if node is x:
        return np.arange(1, math.prod(tail) + 1).reshape(tail)
    if m.is_op(node, *_JOINS):
        parts, dim = [_lanes(part, x, lead) for part in node.args[0]], m.arguments(node)["dim"] % val(node).dim()
        if dim < lead or any(part is None for part in parts):
            return None
        return (np.stack if node.target is aten.stack.default else np.concatenate)(parts, dim - lead)
    if m.is_op(node, *_PICKS):
        return _picked_lanes(node, x, lead)
    if not (m.is_reshape(node) or m.is_widening(node) or m.is_op(node, aten.neg.default)):
        return None
    lanes = _lanes(node.args[0], x, lead)
    if lanes is None:
        return None
    return -lanes if node.target is aten.neg.default else lanes.reshape(tail)


def _picked_lanes(node: Any, x: Node, lead: int) -> Any:
    picker = node.args[0] if node.target is operator.getitem else node
    if not m.is_op(picker, *_PICKS) or picker.target is operator.getitem or len(picker.all_input_nodes) != 1:
        return None
    given = m.arguments(picker)
    lanes, dim = _lanes(given["self"], x, lead), given["dim"] % val(given["self"]).dim()
    if lanes is None or dim < lead:  # a leading dimension kept its size, so only a slice of all of it moves nothing
        return lanes if picker.target is aten.slice.Tensor else None
    index: Any
    if picker.target is aten.slice.Tensor:
        index = slice(given["start"], given["end"], given["step"])
    elif picker.target is aten.select.int:
        index = given["index"]
    elif picker.target is aten.unbind.int:
        index = node.args[1]
    else:
        start = sum(piece.shape[dim] for piece in val(picker)[: node.args[1]])
        index = slice(start, start + shape(node)[dim])
    return np.asarray(lanes[(slice(None),) * (dim - lead) + (index,)])


def _pairs(width: int, interleaved: bool) -> tuple[Any, Any]:
    """The lanes of the first and of the second member of each pair."""
    lanes = np.arange(1, width + 1)
    return (lanes[::2], lanes[1::2]) if interleaved else (lanes[: width // 2], lanes[width // 2 :])


def _tables_fit(cos: Any, sin: Any, like: Any) -> bool:
    fits = m.is_float(cos) and m.same_type(cos, sin) and val(cos).device == val(like).device
    return fits and m.stretches_to(cos, shape(like)) and m.stretches_to(sin, shape(like))


def _fuse_whole(total: Any) -> bool:
    for straight, turned in m.operands(total, m.ADD):
        for wide, cos in m.operands(straight, m.MUL):
            for rotated, sin in m.operands(turned, m.MUL):
                x = m.unwidened(wide)
                if not (m.is_float(x) and shape(x) and m.is_float(rotated) and _tables_fit(cos, sin, x)):
                    continue
                lanes = _lanes(rotated, x, val(x).dim() - 1)
                if lanes is None or lanes.shape != shape(x)[-1:] or lanes.size % 2 or not lanes.size:
                    continue
                for interleaved in (True, False):
                    first, second = _pairs(lanes.size, interleaved)
                    if np.array_equal(lanes[first - 1], -second) and np.array_equal(lanes[second - 1], first):
                        _finish(total, x, cos, sin, interleaved, per_pair=False)
                        return True
    return False


def _halves(node: Any) -> tuple[Any, Any, bool] | None:
    """`(first, second, interleaved)`, if `node` joins two tensors into pairs along their last dimension."""
    given = m.arguments(node)
    if node.target is aten.slice_scatter.default:
        writes = {}
        for _ in range(2):
            if not m.is_op(node, aten.slice_scatter.default):
                return None
            given = m.arguments(node)
            if given["step"] != 2 or not m.is_last(given["dim"], node):
                return None
            source, node = given["src"], given["self"]
            if m.is_op(source, aten.copy.default) and m.same_shape(shape(source), shape(source.args[1])):
                source = source.args[1]
            if m.is_cast(source) and m.same_type(source, node):
                source = source.args[0]
            if not m.same(2 * shape(source)[-1], shape(node)[-1]):
                return None
            writes[given["start"] or 0] = source
        return (writes[0], writes[1], True) if writes.keys() == {0, 1} else None
    if len(given["tensors"]) != 2 or not m.is_last(given["dim"], node):
        return None
    first, second = given["tensors"]
    if node.target is aten.stack.default:
        return first, second, True
    if all(m.is_reshape(t) and m.same_shape((*shape(t.args[0]), 1), shape(t)) for t in (first, second)):
        return first.args[0], second.args[0], True
    return first, second, False


def _products(node: Any, targets: tuple[Any, ...]) -> Iterator[tuple[Any, Any, Any, Any]]:
    """Each reading of `node` as `a * b op c * d`."""
    for left, right in m.operands(node, targets):
        for a, b in m.operands(left, m.MUL):
            for c, d in m.operands(right, m.MUL):
                yield a, b, c, d


def _fuse_halves(joined: Any) -> bool:
    if (found := _halves(joined)) is None:
        return False
    first, second, interleaved = found
    for a, cos, b, sin in _products(first, m.SUB):
        if (a, sin, b, cos) not in _products(second, m.ADD):
            continue
        if not (m.is_float(a) and m.is_float(b) and shape(a) and _tables_fit(cos, sin, a)):
            continue
        half, lead = shape(a)[-1], val(a).dim() - 1
        if not isinstance(half, int) or not half:
            continue
        sources = [a]
        while m.is_op(sources[-1], *_PICKS) or m.is_reshape(sources[-1]) or m.is_widening(sources[-1]):
            sources.append(sources[-1].args[0])
        for x in reversed(sources):
            if not (m.is_tensor(x) and m.same(math.prod(shape(x)[lead:]), 2 * half)):
                continue
            if all(map(np.array_equal, (_lanes(a, x, lead), _lanes(b, x, lead)), _pairs(2 * half, interleaved))):
                rewrite = Rewrite(joined)
                x = rewrite.reshape(x, [*rewrite.sizes(a)[:-1], 2 * half])
                _finish(joined, x, cos, sin, interleaved, per_pair=True)
                return True
    return False


def _fuse_complex(real: Any) -> bool:
    for numbers, turns in m.operands(real.args[0], m.MUL):
        if not (m.is_op(numbers, aten.view_as_complex.default) and shape(numbers) and m.is_tensor(turns)):
            continue
        half = shape(numbers)[-1]
        if not (isinstance(half, int) and half and val(turns).is_complex() and not val(turns).is_conj()):
            continue
        if not m.stretches_to(turns, shape(numbers)) or val(turns).device != val(numbers).device:
            continue
        rewrite = Rewrite(real)
        x = m.unwidened(rewrite.reshape(numbers.args[0], [*rewrite.sizes(numbers)[:-1], 2 * half]))
        # Views of a complex table become views of a real one, so that no complex value is left but the table itself.
        parts = rewrite.call(aten.view_as_real.default, m.unreshaped(turns))
        parts = rewrite.reshape(parts, [*rewrite.sizes(turns), 2])
        cos, sin = (rewrite.call(aten.select.int, parts, -1, i) for i in (0, 1))
        _finish(real, x, cos, sin, True, per_pair=True)
        return True
    return False


def _finish(old: Any, x: Any, cos: Any, sin: Any, interleaved: bool, *, per_pair: bool) -> None:
    """Replace `old`, and the reshapes and the cast that bring it back to the shape and dtype of `x`."""
    later = old
    while m.is_reshape(later := m.sole_user(later)):
        if m.same_shape(shape(later), shape(x)):
            old = later
    if m.is_cast(cast := m.sole_user(old)) and m.same_type(cast, x):
        old = cast
    rewrite = Rewrite(old)
    if per_pair:
        cos, sin = (_per_element(rewrite, table, shape(x)[-1] // 2, interleaved) for table in (cos, sin))
    rotated = rewrite.call(fused_ops.rope, rewrite.cast(x, val(old).dtype), cos, sin, interleaved)
    if not m.same_shape(shape(rotated), shape(old)):
        rotated = rewrite.reshape(rotated, [*rewrite.sizes(rotated)[:-1], *shape(old)[val(x).dim() - 1 :]])
    rewrite.finish(rotated)


def _per_element(rewrite: Rewrite, table: Any, half: int, interleaved: bool) -> Node:
    """A table with an entry for each pair, repeated so as to have one for each element."""
    if not shape(table) or m.same(shape(table)[-1], 1):
        return table
    lead = rewrite.sizes(table)[:-1]
    table = rewrite.call(aten.unsqueeze.default, table, -1 if interleaved else -2)
    table = rewrite.call(aten.expand.default, table, [*lead, *((half, 2) if interleaved else (2, half))])
    return rewrite.reshape(table, [*lead, 2 * half])
