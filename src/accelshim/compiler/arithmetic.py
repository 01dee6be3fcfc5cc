"""The floating-point operations of the torch calls that do nearly all of a model's work."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.node import map_arg

_PRODUCTS = {"linear": 0, "matmul": 0, "__matmul__": 0, "mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
_CONVOLUTIONS = {"conv1d", "conv2d", "conv3d", "convolution"}
_TRANSPOSED = {"conv_transpose1d", "conv_transpose2d", "conv_transpose3d"}
_ATTENTION = {"scaled_dot_product_attention", "attention", "attention_kernel"}


def of_call(name: str, args: Sequence[Any], result: torch.Tensor) -> Any:
    """For the torch function or ATen op `name`; 0 for any but a product, a convolution or attention."""
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    if len(tensors) < 2:
        return 0
    if name in _PRODUCTS:
        return 2 * result.numel() * tensors[_PRODUCTS[name]].shape[-1]
    if name in _CONVOLUTIONS or name in _TRANSPOSED:
        return 2 * (tensors[0] if name in _TRANSPOSED else result).numel() * math.prod(tensors[1].shape[1:])
    if name in _ATTENTION:
        return 2 * (tensors[0].numel() + result.numel()) * tensors[1].shape[-2]
    return 0


def of_graph(graph: GraphModule) -> int:
    """For an ATen graph, at the sizes with which it was traced."""
    total: Any = 0
    for node in graph.graph.nodes:
        if node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor):
            args: Any = map_arg(node.args, lambda arg: arg.meta.get("val"))
            total += of_call(getattr(node.target, "__name__", "").partition(".")[0], args, node.meta["val"])
    return total.node.hint if isinstance(total, torch.SymInt) else total
