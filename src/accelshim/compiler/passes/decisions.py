"""Finds the half-precision values that must be rounded as eager rounds them, because something decides on them.

A target may keep a half-precision value in float32. That only makes arithmetic more exact, but it changes a decision:
`isinf` misses an overflow, and a comparison disagrees with the stored copy of the same value.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from accelshim.base.tensors import tensors_in
from accelshim.compiler.arithmetic import COUNTED

HALVES = (torch.float16, torch.bfloat16)

# These give floats that jump as their operand crosses a value. An op with any other kind of result needs no entry.
_STEPPED = {"floor", "ceil", "round", "trunc", "sign", "sgn", "floor_divide", "remainder", "fmod", "threshold", "histc"}
_STEPPED |= {"nan_to_num", "frac", "heaviside", "hardshrink", "_local_scalar_dense"}


def decided_on(graph: Graph) -> set[Node]:
    """The half-precision results that a decision depends on, back to the nearest matmul, convolution or attention.

    Those sum in another order than eager's anyway, so rounding their operands would cost fusions and gain nothing.
    """
    feeding: set[Node] = set()
    for node in reversed(graph.nodes):
        name = getattr(node.target, "__name__", "").partition(".")[0]
        reads_only_shapes = name.endswith("_like") or name.startswith(("new_", "sym_"))
        passes_on = node.op == "call_function" and name not in COUNTED and not reads_only_shapes
        if passes_on and (node in feeding or _decides(node, name)):
            feeding.update(node.all_input_nodes)
    return {node for node in feeding if node.op == "call_function" and not _dtypes(node).isdisjoint(HALVES)}


def _decides(node: Any, name: str) -> bool:
    if name in _STEPPED or node.kwargs.get("rounding_mode"):
        return True
    return not all(dtype.is_complex or (dtype.is_floating_point and dtype.itemsize > 1) for dtype in _dtypes(node))


def _dtypes(node: Node) -> set[torch.dtype]:
    return {tensor.dtype for tensor in tensors_in(node.meta.get("val"))}
