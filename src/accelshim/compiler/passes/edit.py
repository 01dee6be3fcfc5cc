"""Changing a graph so that every node keeps a true `meta["val"]` and the origin of the code it stands for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from accelshim._torch_private import aten as private
from accelshim.compiler.passes.match import aten, is_reshape, same, same_shape, same_strides, shape, val

# The keys of `meta` that describe a node's value. The rest say where it came from.
_VALUE_KEYS = ("val", "tensor_meta", "example_value", "unbacked_bindings", "eager_input_vals", "original_aten")


def origin(node: Node) -> dict[str, Any]:
    return {key: item for key, item in node.meta.items() if key not in _VALUE_KEYS}


@contextlib.contextmanager
def faking(graph: torch.fx.Graph) -> Iterator[Any]:
    """Compute on the graph's fake tensors, adding no guard."""
    mode = next(val(node).fake_mode for node in graph.nodes if isinstance(val(node), private.FakeTensor))
    unguarded = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
    # The Python dispatcher, because C++ meta kernels refuse symbolic sizes.
    with mode, torch.no_grad(), private.enable_python_dispatcher(), unguarded:
        yield mode


def evaluate(node: Any) -> Any:
    """What `node` gives for the fake values of its operands."""
    args, kwargs = map_arg((node.args, node.kwargs), val)
    with faking(node.graph):
        return callee(node)(*args, **kwargs)


def callee(node: Any) -> Callable[..., Any]:
    if node.op == "call_method":
        return lambda self, *args, **kwargs: getattr(self, node.target)(*args, **kwargs)
    return node.target


def erase(node: Node) -> None:
    """Remove a node that nothing reads, and whatever only it read."""
    pending = [node]
    while pending:
        dead = pending.pop()
        operands = dead.all_input_nodes
        dead.graph.erase_node(dead)
        pending += [n for n in operands if not n.users and n.op == "call_function" and not n.is_impure()]


class Rewrite:
    """Builds the nodes that are to stand for `old`, just before it."""

    def __init__(self, old: Node) -> None:
        self.old = old
        self.graph = old.graph

    def _insert(self, target: Any, args: Sequence[Any], kwargs: Any) -> Node:
        with self.graph.inserting_before(self.old):
            node = self.graph.call_function(target, tuple(args), dict(kwargs))
        node.meta.update(origin(self.old))
        return node

    def call(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        node = self._insert(target, args, kwargs)
        node.meta["val"] = evaluate(node)
        return node

    def sizes(self, node: Node) -> list[Any]:
        """The shape of `node` as arguments: numbers, and nodes for the symbolic ones."""
        return [n if isinstance(n, int) else self.call(aten.sym_size.int, node, i) for i, n in enumerate(shape(node))]

    def cast(self, node: Node, dtype: torch.dtype) -> Node:
        return node if val(node).dtype == dtype else self.call(private.TO_COPY, node, dtype=dtype)

    def reshape(self, node: Any, sizes: Sequence[Any]) -> Node:
        """`node` in another shape. If it was reshaped from that shape, the original serves."""
        wanted = [val(size) for size in sizes]
        chain = [node]
        while is_reshape(chain[-1]):
            chain.append(chain[-1].args[0])
        for earlier in reversed(chain):
            if same_shape(shape(earlier), wanted):
                return earlier
        return self.call(aten.reshape.default, chain[-1], list(sizes))

    def at_rank(self, node: Node, rank: int) -> Node:
        """`node` with leading dimensions of size 1 added, if it has fewer than `rank`."""
        while val(node).dim() < rank:
            node = self.call(aten.unsqueeze.default, node, 0)
        return node

    def trace(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The ATen calls that `function` makes, as nodes. Slower than `call`, so it is for rewrites that are rare."""
        from torch.fx.experimental.proxy_tensor import make_fx

        inputs: dict[Node, None] = {}
        map_arg((args, kwargs), inputs.setdefault)

        def flat(*values: Any) -> Any:
            given = map_arg((args, kwargs), dict(zip(inputs, values, strict=True)).__getitem__)
            return function(*given[0], **given[1])

        # Two nodes may hold one fake tensor, which the tracer would take for one input.
        with faking(self.graph):
            values = [val(n).detach() if isinstance(val(n), torch.Tensor) else val(n) for n in inputs]
            traced = make_fx(flat)(*values)
        copies: dict[Node, Node] = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs, strict=True))
        traced.graph.eliminate_dead_code()
        for node in traced.graph.nodes:
            if node.op == "get_attr":
                raise ValueError(f"{function} makes a tensor from data; use torch.full or torch.arange")
            if node.op == "call_function":
                copies[node] = self._insert(node.target, *map_arg((node.args, node.kwargs), copies.__getitem__))
                copies[node].meta["val"] = val(node)
        return map_arg(traced.graph.output_node().args[0], copies.__getitem__)

    def finish(self, new: Any) -> None:
        """Put `new` in the place of `old`. For an op with several results, `new` is indexed as they are."""
        if isinstance(new, Node):
            self.old.replace_all_uses_with(self.laid_out(new, val(self.old)))
        else:
            for user in list(self.old.users):
                user.replace_all_uses_with(self.laid_out(new[user.args[1]], val(user)))
                self.graph.erase_node(user)
        erase(self.old)

    def laid_out(self, node: Node, like: Any) -> Node:
        """`node` with its dimensions in memory in the order of `like`'s: later views and the caller depend on it."""
        if not isinstance(like, torch.Tensor) or same_strides(like, val(node)):
            return node
        with faking(self.graph):
            order = sorted(range(like.dim()), key=like.stride().__getitem__, reverse=True)
            if val(node).permute(order).is_contiguous():  # `like` has gaps or repeats, which no copy would have
                return node
        wide = [dim for dim in order if not same(like.shape[dim], 1)]
        if wide == sorted(wide):
            return self.call(aten.clone.default, node, memory_format=torch.contiguous_format)
        node = self.call(aten.permute.default, node, order)
        node = self.call(aten.clone.default, node, memory_format=torch.contiguous_format)
        return self.call(aten.permute.default, node, [order.index(dim) for dim in range(len(order))])


def drop_unused_sizes(graph: GraphModule) -> None:
    """`Rewrite.sizes` makes a node for every symbolic size, whether it is then used or not."""
    for node in graph.graph.find_nodes(op="call_function", target=aten.sym_size.int):
        if not node.users:
            erase(node)
