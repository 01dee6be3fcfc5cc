"""Repairs for devices that cannot compute in float64 or int64, or that want `split` written as slices."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from accelshim._torch_private import aten as private
from accelshim.compiler.passes import match as m
from accelshim.compiler.passes.edit import Rewrite, erase
from accelshim.compiler.passes.match import aten, val
from accelshim.devices.record import Device


def split_as_slices(graph: GraphModule, device: Device) -> int:
    """`chunk` and `split` become one slice for each piece."""
    if not device.chunk_as_slices:
        return 0
    splits = [*m.nodes(graph, aten.split.Tensor, aten.split_with_sizes.default)]
    for node in splits:
        rewrite, (x, sizes, dim) = Rewrite(node), m.arguments(node).values()
        bounds: list[Any] = [0]
        for size in sizes if isinstance(sizes, list | tuple) else [sizes] * len(val(node)):
            symbolic = isinstance(size, Node) or isinstance(bounds[-1], Node)
            bounds.append(rewrite.call(operator.add, bounds[-1], size) if symbolic else bounds[-1] + size)
        bounds[-1] = None
        used: set[Any] = {user.args[1] for user in node.users}
        rewrite.finish({i: rewrite.call(aten.slice.Tensor, x, dim, bounds[i], bounds[i + 1]) for i in sorted(used)})
    return len(splits)


def narrow_float64(graph: GraphModule, device: Device) -> int:
    """float64 becomes float32 and complex128 complex64, in the graph's outputs too: the device cannot hold them."""
    if device.float64:
        return 0
    narrowing = _Narrowing(graph, {dtype: device.narrowed(dtype) for dtype in (torch.float64, torch.complex128)})
    fired = narrowing.run()
    output = graph.graph.output_node()
    wide = [node for node in output.all_input_nodes if narrowing.is_wide(val(node))]
    for node in wide:
        output.replace_input_with(node, narrowing.narrow(node, Rewrite(output)))
        if not node.users and node.op == "call_function":
            erase(node)
    return fired


def narrow_int64(graph: GraphModule, device: Device) -> int:
    """Arithmetic on int64 is done in int32. Inputs, outputs and the indices of lookups stay int64."""
    return 0 if device.int64 else _Narrowing(graph, {torch.int64: torch.int32}).run()


class _Narrowing:
    """Makes each op `widen(op(narrow(operands)))`, where narrowing what was just widened gives the value before."""

    def __init__(self, graph: GraphModule, dtypes: Mapping[torch.dtype, torch.dtype]) -> None:
        self.graph, self.dtypes = graph, dtypes
        self.integers = torch.int64 in dtypes
        self.narrowed: dict[Node, Node] = {}
        # In a graph for another device, CPU tensors keep their float64. Integers lose nothing by narrowing.
        on_device = any(m.is_tensor(node) and not val(node).is_cpu for node in graph.graph.nodes)
        self.spare_host = on_device and not self.integers

    def is_wide(self, value: Any) -> bool:
        if isinstance(value, list | tuple):
            return any(map(self.is_wide, value))
        return isinstance(value, torch.Tensor) and value.dtype in self.dtypes and not (self.spare_host and value.is_cpu)

    def narrow(self, node: Node, rewrite: Rewrite) -> Node:
        if not (m.is_tensor(node) and self.is_wide(val(node))):
            return node
        if node not in self.narrowed:
            return rewrite.cast(node, self.dtypes[val(node).dtype])
        return self.narrowed[node]

    def run(self) -> int:
        return sum(self._rewrite(node) for node in list(self.graph.graph.nodes) if m.is_aten(node))

    def _rewrite(self, node: Any) -> bool:
        if self.integers and node.target is aten.copy_.default:  # the update of an input, which keeps its dtype
            return False
        formals = private.schema(node.target).arguments
        given = m.arguments(node)
        operands: list[Node] = []
        spared = {"index", "indices"} | {f.name for f in formals if f.alias_info and f.alias_info.is_write}
        map_arg([item for name, item in given.items() if name not in spared], operands.append)
        makes_wide = self.is_wide(val(node)) and "dtype" in given
        if not (makes_wide or self.is_wide([val(operand) for operand in operands])):
            return False
        numbers = {f.name for f in formals if str(f.type) in ("number", "Optional[number]", "Tensor")}
        if node.target is aten.view.dtype or (self.integers and self._needs_int64(node, [given[n] for n in numbers])):
            return False

        rewrite = Rewrite(node)
        for name, item in given.items():
            if name not in spared:
                given[name] = map_arg(item, lambda operand: self.narrow(operand, rewrite))
            if name in numbers and not self.integers and isinstance(item, float) and math.isfinite(item):
                limit = torch.finfo(torch.float32).max
                given[name] = max(-limit, min(item, limit))
        if "dtype" in given and m.is_tensor(node) and self.is_wide(val(node)):
            given["dtype"] = self.dtypes[val(node).dtype]
        args = [given[f.name] for f in formals if not f.kwarg_only]
        kwargs = {f.name: given[f.name] for f in formals if f.kwarg_only and given[f.name] is not None}
        new = rewrite.call(node.target, *args, **kwargs)
        if m.is_tensor(node):
            rewrite.finish(self._widened(new, node, rewrite))
        else:
            pieces = {user.args[1]: (rewrite.call(operator.getitem, new, user.args[1]), user) for user in node.users}
            rewrite.finish({i: self._widened(piece, user, rewrite) for i, (piece, user) in pieces.items()})
        return True

    def _widened(self, new: Node, old: Node, rewrite: Rewrite) -> Node:
        if val(new).dtype == val(old).dtype:
            return new
        wide = rewrite.laid_out(rewrite.cast(new, val(old).dtype), val(old))
        self.narrowed[wide] = rewrite.laid_out(new, val(old))
        return wide

    @staticmethod
    def _needs_int64(node: Any, numbers: list[Any]) -> bool:
        """Random numbers depend on their dtype, and a constant may not fit."""
        limits = torch.iinfo(torch.int32)
        too_large = any(isinstance(number, int) and not limits.min <= number <= limits.max for number in numbers)
        return too_large or torch.Tag.nondeterministic_seeded in node.target.tags
