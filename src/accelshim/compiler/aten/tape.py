"""The graph under construction, and which of its nodes each fake tensor stands for at this moment.

This is functionalization. A write never changes a node: it gives the base tensor a new node, and each view is replayed
on the new base when it is next read.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from accelshim._torch_private import aten as private
from accelshim.base.errors import CompileError
from accelshim.compiler.aten.numbers import FUNCTIONS
from accelshim.compiler.aten.operators import bind
from accelshim.compiler.program import Origin
from accelshim.compiler.program.sizes import SYMBOLIC, inverse_permutation, same

aten = torch.ops.aten
_RESHAPES = {aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.alias}
_INVERSES = {
    **{op: op for op in (aten.t.default, aten.transpose.int, aten._conj.default, aten._neg_view.default)},
    aten.view_as_complex.default: aten.view_as_real.default,
    aten.view_as_real.default: aten.view_as_complex.default,
}
_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}


@dataclasses.dataclass(eq=False)
class _Slot:
    """A tensor's node as of `version`. A view also has the call that made it from `parent`, and which result it is."""

    node: Node
    version: int = 0
    parent: _Slot | None = None
    call: tuple[Any, Sequence[Any], Mapping[str, Any]] = (None, (), {})
    part: int | None = None


class Tape:
    def __init__(self) -> None:
        self.graph = Graph()
        self.constants: dict[str, torch.Tensor | GraphModule] = {}
        self.origin = Origin()
        self._slots: dict[int, tuple[torch.Tensor, _Slot]] = {}  # by id; the reference keeps the id from being reused
        self._inputs: list[tuple[Node, _Slot]] = []
        self._numbers: dict[Any, Node] = {}

    def placeholder(self, name: str, fake: Any) -> Any:
        """Add an input, and return what to trace with."""
        if isinstance(fake, torch.Tensor):
            if not isinstance(fake, private.FakeTensor):
                raise CompileError(f"{name} is a {type(fake).__name__}, and only plain tensors can be compiled.")
            fake = fake.detach()
        node = self._described(self.graph.placeholder(name), fake)
        if isinstance(fake, torch.Tensor):
            self._inputs.append((node, self._track(fake, _Slot(node))))
        elif isinstance(fake, SYMBOLIC):
            self._numbers.setdefault(fake.node.expr, node)
        return fake

    def constant(self, tensor: torch.Tensor) -> torch.Tensor:
        """Add a real tensor whose values are part of the graph, and return its fake."""
        name = f"constant{len(self.constants)}"
        self.constants[name] = tensor
        fake = aten.lift_fresh_copy.default(tensor)
        held = self._described(self.graph.create_node("get_attr", name), fake.detach())
        self._track(fake, _Slot(self._add(aten.lift_fresh_copy.default, (held,), {}, fake)))
        return fake

    def item(self, tensor: torch.Tensor, number: Any) -> Any:
        self.record(aten._local_scalar_dense.default, (tensor,), {}, number)
        return number

    def record(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, view: bool = False) -> None:
        """Add a call that gave `result`. With `view`, the result shares the first argument's memory."""
        node = self._add(op, self.nodes(tuple(args)), self.nodes(kwargs) if kwargs else {}, result)
        self._bind(node, result, self._slot(args[0]) if view else None)

    def alias(self, tensor: torch.Tensor, other: torch.Tensor) -> None:
        """Let `tensor` be another name for `other`."""
        self._track(tensor, self._slot(other))

    def detach_history(self, tensor: torch.Tensor) -> torch.Tensor:
        """Before an in-place view op such as `unsqueeze_`, give the recorded nodes a copy with the old shape."""
        twin = tensor.detach()
        self.alias(twin, tensor)
        for node in self.graph.nodes:
            if node.meta["val"] is tensor:
                node.meta["val"] = twin
        return twin

    def write(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        slot, node = self._slot(tensor), self._read(self._slot(value))
        if value.dtype != tensor.dtype:
            node = self._call(aten.copy.default, self._read(slot), node)
        while (parent := slot.parent) is not None:
            slot, node = parent, self._scatter(slot, self._read(parent), node)
        if not same(node.meta["val"].stride(), slot.node.meta["val"].stride()):
            node = self._call(aten.copy.default, slot.node, node)  # keep its strides, so that its views can be replayed
        slot.node = node
        slot.version += 1

    def finish(self, outputs: Sequence[Any]) -> None:
        results = self.nodes(tuple(outputs))
        for placeholder, slot in self._inputs:
            if slot.version:
                self._add(aten.copy_.default, (placeholder, slot.node), {}, placeholder.meta["val"])
        self._described(self.graph.output(results), tuple(outputs))

    def nodes(self, item: Any) -> Any:
        """`item` with nodes in place of its tensors and symbolic numbers."""
        return map_aggregate(item, self._node)

    def _node(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return self._read(self._slot(item))
        if isinstance(item, GraphModule):
            self.constants[name := f"subgraph{len(self.constants)}"] = item
            return self._described(self.graph.create_node("get_attr", name), None)
        return self._number(item) if isinstance(item, SYMBOLIC) else item

    def _number(self, number: Any) -> Any:
        expr = number.node.expr
        return self._expression(expr) if expr.free_symbols else number.node.pytype(expr)

    def _expression(self, expr: Any) -> Any:
        if not expr.free_symbols:
            return int(expr) if expr.is_integer else float(expr)
        if expr not in self._numbers:
            if (function := FUNCTIONS.get(type(expr).__name__)) is None:
                raise CompileError(f"the number {expr} cannot be worked out from the sizes that are passed in")
            parts, call = list(map(self._expression, expr.args)), functools.partial(self._call, function)
            self._numbers[expr] = functools.reduce(call, parts) if len(parts) > 1 else call(*parts)
        return self._numbers[expr]

    def _slot(self, tensor: torch.Tensor) -> _Slot:
        if id(tensor) not in self._slots:
            if isinstance(tensor, private.FakeTensor):
                raise CompileError("it uses a tensor that is no input of the graph")
            self.alias(tensor, self.constant(tensor))
        return self._slots[id(tensor)][1]

    def _track(self, tensor: torch.Tensor, slot: _Slot) -> _Slot:
        self._slots[id(tensor)] = (tensor, slot)
        return slot

    def _bind(self, node: Node, result: Any, parent: _Slot | None, part: int | None = None, of: Any = None) -> None:
        of = of or node
        if isinstance(result, torch.Tensor):
            call = (of.target, of.args[1:], of.kwargs)
            self._track(result, _Slot(node, parent.version, parent, call, part) if parent else _Slot(node))
        elif isinstance(result, SYMBOLIC):
            self._numbers.setdefault(result.node.expr, node)
        elif isinstance(result, tuple | list):
            for index, item in enumerate(result):
                if item is not None:
                    self._bind(self._add(operator.getitem, (node, index), {}, item), item, parent, index, node)

    def _read(self, slot: _Slot) -> Node:
        if slot.parent is not None:
            source = self._read(slot.parent)
            if slot.version != slot.parent.version:
                slot.node, slot.version = self._view(slot, source), slot.parent.version
        return slot.node

    def _view(self, slot: _Slot, source: Node) -> Node:
        op, args, kwargs = slot.call
        node = self._call(op, source, *args, **kwargs)
        return node if slot.part is None else self._call(operator.getitem, node, slot.part)

    def _scatter(self, slot: _Slot, parent: Node, value: Node) -> Node:
        """What `parent` holds once its view `slot` holds `value`."""
        op, args, kwargs = slot.call
        whole = parent.meta["val"]
        if op is aten.view.dtype:
            return self._call(op, self._packed(value), whole.dtype)
        if op.overloadpacket in _RESHAPES:
            return self._reshape(value, whole.shape)
        if op is aten.permute.default:
            return self._call(op, value, inverse_permutation([dim % whole.dim() for dim in args[0]]))
        if op in _INVERSES:
            return self._call(_INVERSES[op], self._packed(value) if op is aten.view_as_real.default else value, *args)
        if op in _SCATTERS:
            return self._call(_SCATTERS[op], parent, value, *bind(op, (parent, *args), kwargs)[1:])
        if op is aten.as_strided.default:
            raise CompileError("it writes through as_strided")
        # For any other view, apply it to an arange of the parent's shape: that gives the indices to scatter to.
        numbers = self._call(aten.arange.default, self._node(whole.numel()), device=whole.device)
        positions = self._view(slot, self._reshape(numbers, whole.shape))
        flat = self._call(aten.index_put.default, self._reshape(parent, [whole.numel()]), [positions], value)
        return self._reshape(flat, whole.shape)

    def _packed(self, node: Node) -> Node:
        if node.meta["val"].is_contiguous():
            return node
        return self._call(aten.clone.default, node, memory_format=torch.contiguous_format)

    def _reshape(self, node: Node, shape: Sequence[Any]) -> Node:
        return self._call(aten.view.default, self._packed(node), self.nodes(list(shape)))

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        fake_args, fake_kwargs = map_arg((args, kwargs), lambda node: node.meta["val"])
        return self._add(op, args, kwargs, op(*fake_args, **fake_kwargs))

    def _add(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Node:
        name = f"{op.__name__.partition('.')[0]}_{len(self.graph.nodes)}"  # FX's own naming is slow
        return self._described(self.graph.create_node("call_function", op, args, kwargs, name), result)

    def _described(self, node: Node, fake: Any) -> Node:
        node.meta["val"], node.meta["origin"] = fake, self.origin
        return node
