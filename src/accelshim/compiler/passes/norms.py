"""Recognises RMSNorm where a model writes it out."""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule

from accelshim.compiler import fused_ops
from accelshim.compiler.passes import match as m
from accelshim.compiler.passes.edit import Rewrite
from accelshim.compiler.passes.match import aten, val
from accelshim.devices.record import Device


def rms_norm(graph: GraphModule, device: Device) -> int:
    """`x * rsqrt(mean(x ** 2) + eps)` over the last dimension, with the casts around it and the weight after it."""
    written = [*m.nodes(graph, aten.rsqrt.default, aten.sqrt.default, aten.pow.Tensor_Scalar)]
    return sum(map(_fuse_written_rms_norm, written))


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
