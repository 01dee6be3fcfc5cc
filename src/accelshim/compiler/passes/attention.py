"""Attention written out as matmul, softmax, matmul; and keys and values repeated for grouped queries."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from torch.fx import GraphModule, Node

from accelshim._torch_private import aten as private
from accelshim.compiler import fused_ops
from accelshim.compiler.passes import match as m
from accelshim.compiler.passes.edit import Rewrite
from accelshim.compiler.passes.match import aten, shape, val
from accelshim.devices.record import Device

# Adding a number below this to a score gives that number again, so filling with it equals adding it.
_ABSORBING = -1e30
_MATMULS = (aten.matmul.default, aten.bmm.default, aten.mm.default)


def attention(graph: GraphModule, device: Device) -> int:
    """Counts each attention that it changes. A plain call of SDPA is one op already."""
    if not torch.backends.cuda.math_sdp_enabled():  # the switch serves every device
        return 0  # the kernels that `sdpa_kernel` has left may refuse a call that the model does not make itself
    before = set(m.nodes(graph, fused_ops.attention))
    for softmax in m.nodes(graph, private.SOFTMAX):
        _fuse_written(softmax)
    for node in [*m.nodes(graph, fused_ops.attention)] if device.grouped_attention else []:
        _share_heads(node)
    return len(set(m.nodes(graph, fused_ops.attention)) - before)


@dataclasses.dataclass
class _Scores:
    """`scale * product + sum(biases)`. Each of `fills` is a condition, the value, and whether true means fill."""

    product: Node
    query: Any
    keys: Any  # transposed
    scale: float = 1.0
    biases: list[Any] = dataclasses.field(default_factory=list)
    fills: list[tuple[Any, float, bool]] = dataclasses.field(default_factory=list)


def _keeps_rows(node: Any) -> bool:
    """Whether `node` is a cast, or a reshape of all but the last two dimensions."""
    return m.is_cast(node) or (m.is_reshape(node) and m.same_shape(shape(node)[-2:], shape(node.args[0])[-2:]))


def _scores(node: Any, sizes: tuple[Any, ...], scaled: bool = False) -> _Scores | None:
    """Read back from the input of a softmax, of shape `sizes`, to a batched matmul. Masks come after all scaling."""
    if not m.is_float(node) or m.sole_user(node) is None:
        return None
    if m.is_op(node, *_MATMULS):
        return _Scores(node, *node.args)
    if _keeps_rows(node):
        return _scores(node.args[0], sizes, scaled)
    if step := m.with_number(node, m.MUL) or m.with_number(node, m.DIV):
        if step[1] and (found := _scores(step[0], sizes, True)):
            found.scale *= step[1] if m.is_op(node, *m.MUL) else 1 / step[1]
            return found
        return None
    maskable = not scaled and m.same_shape(shape(node), sizes)
    if m.is_op(node, aten.baddbmm.default):
        given = m.arguments(node)
        if m.number(given["alpha"]) is None or not (given["beta"] == 0 or (given["beta"] == 1 and maskable)):
            return None
        biases = [given["self"]] if given["beta"] else []
        return _Scores(node, given["batch1"], given["batch2"], given["alpha"], biases)
    if not maskable:
        return None
    for inner, bias in m.operands(node, m.ADD):
        if m.is_float(bias) and bias is not inner and _has_shape(inner, sizes) and (found := _scores(inner, sizes)):
            found.biases.append(bias)
            return found
    choices = []
    if m.is_op(node, aten.masked_fill.Scalar, aten.masked_fill.Tensor):
        choices = [(node.args[0], node.args[1], node.args[2], True)]
    elif m.is_op(node, aten.where.self):
        choices = [(node.args[2], node.args[0], node.args[1], True), (node.args[1], node.args[0], node.args[2], False)]
    for inner, condition, filler, when in choices:
        value = m.number(filler)
        if value is not None and value < _ABSORBING and _has_shape(inner, sizes) and (found := _scores(inner, sizes)):
            # Under two fills the later one wins, which a sum of them would not give.
            if found.fills or found.biases:
                return None
            found.fills.append((condition, value, when))
            return found
    return None


def _has_shape(node: Any, sizes: tuple[Any, ...]) -> bool:
    return m.is_tensor(node) and m.same_shape(shape(node), sizes)


def _fuse_written(softmax: Any) -> None:
    sizes = shape(softmax)
    if len(sizes) < 2 or not m.is_last(softmax.args[1], softmax) or any(m.same(size, 0) for size in sizes):
        return
    weights = softmax
    while _keeps_rows(last := m.sole_user(weights)):
        weights = last
    if not m.is_op(last, *_MATMULS) or last.args[0] is not weights or last.args[1] is weights:
        return
    scores, value = _scores(softmax.args[0], sizes), last.args[1]
    if scores is None or not _fits(scores, weights, value):
        return
    # Fast kernels want a batch and heads.
    lead = [_given_size(softmax.graph, size) for size in (1,) * (4 - len(sizes)) + sizes[:-2]]
    tensors = (scores.query, scores.keys, value)
    ready = all(m.same_shape(shape(tensor)[:-2], sizes[:-2]) for tensor in tensors)
    if not ready and lead.count(-1) > 1:
        return

    rewrite = Rewrite(last)
    if ready:
        query, keys, values = (rewrite.at_rank(tensor, 4) for tensor in tensors)
    else:
        query, keys, values = (rewrite.reshape(tensor, [*lead, *rewrite.sizes(tensor)[-2:]]) for tensor in tensors)
    mask, key = _mask(rewrite, scores, value), _transposed(rewrite, keys)
    result = rewrite.call(fused_ops.attention, query, key, values, mask, float(scores.scale), False)
    if mask is not None and (scores.biases or scores.fills[0][1] == -math.inf):
        # A softmax over nothing but -inf is NaN, where the fused op gives zeros.
        blind = rewrite.call(aten.eq.Scalar, rewrite.call(aten.amax.default, mask, [-1], True), -math.inf)
        result = rewrite.call(aten.where.self, blind, _scalar(rewrite, math.nan, value), result)
    rewrite.finish(rewrite.reshape(result, [*rewrite.sizes(value)[:-2], *rewrite.sizes(result)[-2:]]))


def _given_size(graph: torch.fx.Graph, size: Any) -> Any:
    """`size` as an argument of `reshape`: itself, the graph's input that holds it, or -1."""
    if isinstance(size, int):
        return size
    symbols = (node for node in graph.find_nodes(op="placeholder") if isinstance(val(node), torch.SymInt))
    return next((node for node in symbols if m.same(val(node), size)), -1)


def _fits(scores: _Scores, weights: Any, value: Any) -> bool:
    """Whether neither matmul broadcasts, and all is of one dtype."""
    for a, b in ((scores.query, scores.keys), (weights, value)):
        if min(val(a).dim(), val(b).dim()) < 2 or not m.same_shape(shape(a)[:-2], shape(b)[:-2]):
            return False
    if any(-math.inf < fill < torch.finfo(val(value).dtype).min for _, fill, _ in scores.fills):
        return False
    return all(m.same_type(tensor, value) for tensor in (scores.query, *scores.biases))


def _scalar(rewrite: Rewrite, value: float, like: Any) -> Node:
    return rewrite.call(aten.scalar_tensor.default, value, dtype=val(like).dtype, device=val(like).device)


def _mask(rewrite: Rewrite, scores: _Scores, like: Any) -> Any:
    terms = list(scores.biases)
    for condition, value, when in scores.fills:
        filled, kept = _scalar(rewrite, value, like), _scalar(rewrite, 0.0, like)
        terms.insert(0, rewrite.call(aten.where.self, condition, *((filled, kept) if when else (kept, filled))))
    if not terms:
        return None
    mask = terms[0]
    for term in terms[1:]:
        mask = rewrite.call(aten.add.Tensor, mask, term)
    return rewrite.at_rank(mask, 4)


def _transposed(rewrite: Rewrite, node: Any) -> Node:
    rank = val(node).dim()
    order = [*range(rank - 2), rank - 1, rank - 2]
    if m.is_op(node, aten.permute.default) and [dim % rank for dim in node.args[1]] == order:
        return node.args[0]
    if m.is_op(node, aten.transpose.int) and {dim % rank for dim in node.args[1:]} == {rank - 2, rank - 1}:
        return node.args[0]
    return rewrite.call(aten.permute.default, node, order)


def _unrepeated(node: Any) -> Any:
    """The [B, G, 1, S, D] tensor that `node` [B, G * n, S, D] repeats along its heads, if it does."""
    spread = m.unreshaped(node)
    if val(node).dim() != 4 or not m.is_op(spread, aten.expand.default):
        return None
    source, (batch, _, *rest) = spread.args[0], shape(node)
    if val(spread).dim() != 5 or not m.same_shape(shape(source), (batch, shape(spread)[1], 1, *rest)):
        return None
    return source if m.same_shape(shape(source)[3:], shape(spread)[3:]) and m.same(shape(spread)[0], batch) else None


def _share_heads(node: Any) -> None:
    """Undo `repeat_kv`, which copies the whole cache for each token, and leave the grouping to SDPA."""
    query, key, value, *rest = node.args
    keys, values = _unrepeated(key), _unrepeated(value)
    if keys is None or values is None or not m.same(shape(keys)[1], shape(values)[1]):
        return
    if val(query).dim() != 4 or not all(m.same(shape(query)[1], shape(t)[1]) for t in (key, value)):
        return
    rewrite = Rewrite(node)
    shared = [rewrite.reshape(t, [size for i, size in enumerate(rewrite.sizes(t)) if i != 2]) for t in (keys, values)]
    rewrite.finish(rewrite.call(fused_ops.attention, query, *shared, *rest))


def pin_kernel(graph: GraphModule, name: str) -> None:
    """Have the registry's kernel `name` compute attention, wherever the operands are the batch of heads it expects."""
    for node in m.nodes(graph, fused_ops.attention):
        query, key, value, mask, scale, causal = m.arguments(node).values()
        if val(query).dim() > 4 or not all(m.same_shape(shape(t)[:-3], shape(query)[:-3]) for t in (key, value)):
            continue
        heads_agree = m.same_shape(shape(key)[:-2], shape(value)[:-2])
        if not heads_agree or not m.same_shape(shape(node)[:-1], shape(query)[:-1]):
            continue
        rewrite = Rewrite(node)
        tensors = [None if t is None else rewrite.at_rank(t, 4) for t in (query, key, value, mask)]
        result = rewrite.call(torch.ops.accelshim.attention_kernel.default, *tensors, scale, causal, name)
        rewrite.finish(rewrite.reshape(result, rewrite.sizes(result)[-val(node).dim() :]))
