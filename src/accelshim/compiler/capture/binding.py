"""How a captured graph's arguments and results map to a program's inputs and outputs.

A program takes real tensors and gives fresh ones. A graph also takes and returns sizes and complex tensors, and may
return an argument, or views of an argument or of one result. Those are put back together here.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from accelshim._torch_private import capture as private
from accelshim.base.errors import CompileError
from accelshim.compiler.program.expression import evaluate, from_sympy


@dataclasses.dataclass(frozen=True)
class Binding:
    """Plain data, so that it can be stored. Tensors are numbered through the arguments and on through the outputs.

    A result is ["tensor", i], ["view", i, sizes, strides, offset], ["number", expression] or ["none"].
    A view of another dtype has that dtype's name at its end.
    """

    arity: int
    sizes: dict[str, int]  # symbol to argument
    complex: list[int]
    on_host: list[int]  # outputs that eager leaves on the CPU
    results: list[list[Any]]

    def inputs(self, args: Sequence[Any]) -> Sequence[torch.Tensor]:
        if self.complex:
            args = [torch.view_as_real(arg) if i in self.complex else arg for i, arg in enumerate(args)]
        if not self.sizes:
            return args
        tensors = list(args)
        for position in sorted({*self.sizes.values()}, reverse=True):
            del tensors[position]
        return tensors

    def with_more_arguments(self, count: int) -> Binding:
        """For a graph that takes `count` further real tensors, after the others."""

        def moved(number: int) -> int:
            return number + count * (number >= self.arity)

        results = [[r[0], moved(r[1]), *r[2:]] if r[0] in ("tensor", "view") else r for r in self.results]
        return Binding(
            self.arity + count, self.sizes, [*map(moved, self.complex)], [*map(moved, self.on_host)], results
        )

    def restore(self, outputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """A program's outputs, as the graph gives them."""
        if not self.complex and not self.on_host:
            return outputs
        numbered = list(enumerate(outputs, self.arity))
        moved = [(i, output.cpu() if i in self.on_host else output) for i, output in numbered]
        return [torch.view_as_complex(output) if i in self.complex else output for i, output in moved]

    def assemble(self, args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> list[Any]:
        def result(kind: str, *parts: Any) -> Any:
            if kind == "none":
                return None
            if kind == "number":
                return number(parts[0])
            base = args[parts[0]] if parts[0] < self.arity else outputs[parts[0] - self.arity]
            if kind == "tensor":
                return base
            sizes, strides = (list(map(number, part)) for part in parts[1:3])
            if len(parts) > 4:
                other = base.new_empty(0, dtype=getattr(torch, parts[4]))
                start = base.storage_offset() * base.itemsize // other.itemsize + number(parts[3])
                return other.set_(base.untyped_storage(), start, sizes, strides)
            return base.as_strided(sizes, strides, base.storage_offset() + number(parts[3]))

        def number(expr: str) -> Any:
            if expr not in numbers:  # results often have the same layout
                numbers[expr] = evaluate(expr, {name: args[position] for name, position in self.sizes.items()})
            return numbers[expr]

        numbers: dict[str, Any] = {}
        return [result(*spec) for spec in self.results]


def example_values(graph: GraphModule) -> list[Any]:
    return [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]


def bind(graph: GraphModule, place: torch.device, lone_views: bool = True) -> Binding:
    """Work out the binding of Dynamo's `graph`, and leave it returning only the tensors that must be computed.

    Without `lone_views`, a view that shares its memory with no argument and no other result is computed by itself.
    """
    values = example_values(graph)
    for value in values:
        if not isinstance(value, torch.SymInt) and type(value).__name__ != "FakeTensor":
            raise CompileError(f"it reads a {type(value).__name__}, and only plain tensors and sizes are compiled")
        if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_conj() or value.is_neg()):
            raise CompileError("it reads a sparse tensor, or a lazily conjugated one")
    arity = len(values)
    sizes = {f"_{i}": i for i, value in enumerate(values) if isinstance(value, torch.SymInt)}
    symbols = {values[i].node.expr: name for name, i in sizes.items() if values[i].node.expr.is_Symbol}

    def text(number: Any) -> str:
        if not hasattr(number, "node"):
            return repr(number)
        expr = number.node.expr
        if not expr.free_symbols <= symbols.keys():
            raise CompileError("it returns a number that depends on the values in a tensor")
        return from_sympy(expr.xreplace({s: type(s)(name, **s.assumptions0) for s, name in symbols.items()}))

    output = graph.graph.output_node()
    computed: list[Any] = []
    results: list[list[Any]] = []
    numbers = {node: i for i, node in enumerate(graph.graph.find_nodes(op="placeholder"))}
    returned: Any = output.args[0]
    owners = {x: _owner(x) for x in output.all_input_nodes if isinstance(x.meta["example_value"], torch.Tensor)}
    if not lone_views:
        sharers = collections.Counter([*owners.values(), *numbers])
        owners = {node: node if sharers[owner] == 1 else owner for node, owner in owners.items()}
    for node in returned:
        value = node.meta["example_value"] if isinstance(node, Node) else node
        if not isinstance(value, torch.Tensor):
            results.append(["none"] if value is None else ["number", text(value)])
            continue
        if (owner := owners[node]) not in numbers:
            numbers[owner] = len(values)
            values.append(owner.meta["example_value"])
            computed.append(owner)
        base = values[number := numbers[owner]]
        if value.dtype == base.dtype and _same_layout(value, base):
            results.append(["tensor", number])
            continue
        offset = value.storage_offset() - base.storage_offset() * base.itemsize // value.itemsize
        view = ["view", number, list(map(text, value.shape)), list(map(text, value.stride())), text(offset)]
        results.append(view if value.dtype == base.dtype else [*view, str(value.dtype).removeprefix("torch.")])
    output.args = (tuple(computed),)
    graph.recompile()
    tensors = [(i, value) for i, value in enumerate(values) if isinstance(value, torch.Tensor)]
    on_host = [i for i, value in tensors if i >= arity and value.device.type != place.type]
    return Binding(arity, sizes, [i for i, value in tensors if value.is_complex()], on_host, results)


def _owner(node: Node) -> Node:
    """The node whose memory this one's value lies in: an argument, or a tensor that fills its whole storage.

    A node that is a view of neither, or a lazily conjugated one, is computed as a tensor of its own.
    """
    value = node.meta["example_value"]
    if value.is_conj() or value.is_neg() or value.layout != torch.strided:
        return node
    storage, chain = private.storage_id(value.untyped_storage()), [node]

    def shares(other: Node) -> bool:
        example = other.meta.get("example_value")
        parts = example if isinstance(example, tuple | list) else [example]
        tensors = (part for part in parts if isinstance(part, torch.Tensor) and part.layout == torch.strided)
        return any(private.storage_id(tensor.untyped_storage()) == storage for tensor in tensors)

    while (parent := next(filter(shares, chain[-1].all_input_nodes), None)) is not None:
        chain.append(parent)
    if chain[-1].op == "placeholder":
        return chain[-1]
    whole = (each for each in reversed(chain) if _fills_storage(each.meta["example_value"]))
    return next(whole, node)


def _fills_storage(tensor: Any) -> bool:
    if not isinstance(tensor, torch.Tensor) or tensor.is_conj() or tensor.is_neg():
        return False
    dense = not any(statically_known_true(stride == 0) for stride in tensor.stride())
    return dense and statically_known_true(tensor.numel() * tensor.itemsize == tensor.untyped_storage().nbytes())


def _same_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    first, second = ((*t.shape, *t.stride(), t.storage_offset()) for t in (a, b))
    return a.ndim == b.ndim and all(statically_known_true(x == y) for x, y in zip(first, second, strict=True))
