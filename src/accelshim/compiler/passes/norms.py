"""Fusions of normalisations that models write out."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule

from accelshim.compiler import fused_ops
from accelshim.compiler.passes import match as m
from accelshim.compiler.passes.edit import Rewrite
from accelshim.compiler.passes.match import aten, val
from accelshim.devices.record import Device


def rms_norm(graph: GraphModule, device: Device) -> int:
    """`x * rsqrt(mean(x ** 2) + eps)` over the last dimension, with the casts around it and the weight after it."""
    written = [*m.nodes(graph, aten.rsqrt.default, aten.sqrt.default, aten.pow.Tensor_Scalar)]
    fired = sum(map(_fuse_written_rms_norm, written))
    return fired + sum(map(_fuse_named_rms_norm, m.nodes(graph, aten.rms_norm.default)))


def _mean_square(node: Any) -> tuple[Any, float] | None:
    """`(x, eps)` if `node` is `mean(x ** 2, -1, keepdim=True) + eps`."""
    mean, eps = m.with_number(node, m.ADD) or (node, 0.0)
    if not m.is_op(mean, aten.mean.dim):
        return None
    given = m.arguments(mean)
    square, dims = given["self"], given["dim"] or []
    if not (given["keepdim"] and len(dims) == 1 and m.is_last(dims[0], square) and m.same_type(mean, square)):
        return None
    if m.is_op(square, aten.pow.Tensor_Scalar) and square.args[1] == 2:
        return m.unwidened(square.args[0]), eps
    if m.is_op(square, aten.mul.Tensor) and square.args[0] is square.args[1]:
        return m.unwidened(square.args[0]), eps
    return None


def _fuse_written_rms_norm(root: Any) -> bool:
    if m.is_op(root, aten.pow.Tensor_Scalar) and root.args[1] != -0.5:
        return False
    found, last = _mean_square(root.args[0]), m.sole_user(root)
    if found is None:
        return False
    x, eps = found
    uses = m.operands(last, m.DIV if root.target is aten.sqrt.default else m.MUL)
    if not (m.is_float(x) and m.shape(x) and any(m.unwidened(a) is x and b is root for a, b in uses)):
        return False

    if m.is_cast(cast := m.sole_user(last)) and m.same_type(cast, x):
        last = cast
    weight = None
    for normed, factor in m.operands(m.sole_user(last), m.MUL):
        if (
            factor is not normed is last
            and m.same_type(factor, last)
            and m.same_shape(m.shape(factor), m.shape(x)[-1:])
        ):
            weight, last = factor, m.sole_user(last)
            break

    rewrite = Rewrite(last)
    rewrite.finish(rewrite.call(fused_ops.rms_norm, rewrite.cast(x, val(last).dtype), weight, float(eps)))
    return True


def _fuse_named_rms_norm(node: Any) -> bool:
    given = m.arguments(node)
    x, weight, eps = given["input"], given["weight"], given["eps"]
    if len(given["normalized_shape"]) != 1 or not m.is_float(x) or not m.same_type(x, node):
        return False
    if eps is None:
        eps = torch.finfo(torch.promote_types(val(x).dtype, torch.float32)).eps
    if m.number(eps) is None or not (weight is None or m.same_type(weight, x)):
        return False
    rewrite = Rewrite(node)
    rewrite.finish(rewrite.call(fused_ops.rms_norm, x, weight, float(eps)))
    return True


def ada_layer_norm(graph: GraphModule, device: Device) -> int:
    """`layer_norm(x) * (1 + scale) + shift`, for a norm over the last dimension that has no weights of its own."""
    return sum(map(_fuse_ada_layer_norm, m.nodes(graph, aten.layer_norm.default)))


def _fuse_ada_layer_norm(normed: Any) -> bool:
    given = m.arguments(normed)
    x, eps = given["input"], m.number(given["eps"])
    if eps is None or given["weight"] or given["bias"] or len(given["normalized_shape"]) != 1:
        return False
    product = m.sole_user(normed)
    gains = [m.with_number(gain, m.ADD) for a, gain in m.operands(product, m.MUL) if a is normed]
    if not gains or gains[0] is None or gains[0][1] != 1:
        return False
    scale, total = gains[0][0], m.sole_user(product)
    shifts = [shift for a, shift in m.operands(total, m.ADD) if a is product and shift is not product]
    if not shifts or not all(m.same_type(t, x) and m.stretches_to(t, m.shape(x)) for t in (scale, shifts[0])):
        return False
    rewrite = Rewrite(total)
    rewrite.finish(rewrite.call(fused_ops.ada_layer_norm, x, scale, shifts[0], float(eps)))
    return True
