"""What a user adds to the compiler: passes, decompositions and ops to leave on ATen."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from accelshim._torch_private import aten as private
from accelshim.base.errors import CompileError, OptionError
from accelshim.base.options import Options
from accelshim.compiler.passes import match as m
from accelshim.compiler.passes.edit import Rewrite, callee, evaluate, faking, origin
from accelshim.devices.record import Device


def check_additions(options: Options) -> None:
    """Raise now what the first trace would."""
    for name in ("passes_before", "passes_after"):
        if not all(map(callable, given := getattr(options, name))):
            raise OptionError(f"{name}={given!r} is not valid: pass a list of functions.")
    if options.decompositions or options.leave_on_aten:
        from accelshim.compiler.aten.decompositions import decompositions  # slow to import, for a warm start

        decompositions(options)


@contextlib.contextmanager
def hiding(graph: GraphModule, ops: Collection[Any]) -> Iterator[None]:
    """Inside the block no pass of ours matches a call of `ops`."""
    from accelshim.compiler.aten.operators import all_overloads

    hidden = [*m.nodes(graph, *all_overloads(ops, "leave_on_aten"))]
    for node in hidden:
        node.meta[m.HIDDEN] = True
    yield
    for node in hidden:
        del node.meta[m.HIDDEN]


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", None) or type(function).__name__


def run_user_pass(function: Callable[..., int], graph: GraphModule, device: Device) -> int:
    """Also makes good what a short pass leaves out: fake values, origins, and ATen spellings."""

    def spelling(node: Node) -> Any:
        return node.target, node.args, node.kwargs

    before = {node: spelling(node) for node in graph.graph.nodes}
    graph.recompile()
    try:
        fired = function(graph, device)
        if not isinstance(fired, int):
            raise TypeError(f"it must change the graph in place and return how often it fired, not {fired!r:.40}")
        graph.graph.lint()
        changed: set[Node] = set()
        for node in list(graph.graph.nodes):
            edited = before.get(node) != spelling(node) or not changed.isdisjoint(node.all_input_nodes)
            if edited and node.op not in ("placeholder", "output"):
                changed.update(_refresh(node, graph))
    except Exception as error:
        raise CompileError(f"The pass {name_of(function)} failed: {type(error).__name__}: {error}") from error
    return int(fired)


def _refresh(node: Any, graph: GraphModule) -> list[Node]:
    """Work out the value of a new or edited node. Returns the nodes whose readers must be looked at again."""
    old = m.val(node)
    if not origin(node):
        neighbours = (*node.users, *node.all_input_nodes)
        node.meta.update(next(filter(None, map(origin, neighbours)), {}))
    if node.op == "get_attr":
        with faking(node.graph) as mode:
            node.meta["val"] = mode.from_tensor(getattr(graph, node.target), static_shapes=True)
        return [node]
    new = node.meta["val"] = evaluate(node)
    is_operator = isinstance(node.target, private.OpOverload | private.HigherOrderOperator)
    if isinstance(new, torch.Tensor) and not is_operator and node.target is not operator.getitem:
        rewrite, readers = Rewrite(node), list(node.users)
        rewrite.finish(rewrite.trace(callee(node), *node.args, **node.kwargs))
        return [operand for reader in readers for operand in reader.all_input_nodes]
    alike = isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and old.dtype == new.dtype
    return [] if alike and m.same_shape(old.shape, new.shape) and m.same_strides(old, new) else [node]
