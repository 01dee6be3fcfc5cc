"""What the vendors' compilers share: each is reached through `torch.compile`, and builds on the first call."""

from __future__ import annotations

import abc
import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch.fx import GraphModule, Node
from torch.fx.passes.split_module import split_module

from accelshim._torch_private import aten as private
from accelshim._torch_private import capture as private_capture
from accelshim.base.errors import CompileError
from accelshim.compiler.dump import graph_text
from accelshim.compiler.passes import expand_fused
from accelshim.compiler.targets.base import Context, Delegate
from accelshim.devices import probes, synchronize
from accelshim.devices.spare_noise import spare_noise


class VendorTarget(Delegate):
    fuses = False  # a vendor's own patterns are written against plain ATen
    library: ClassVar[str]  # one of probes.LIBRARIES

    @abc.abstractmethod
    def arguments(self, graph: GraphModule, context: Context) -> dict[str, Any]:
        """Set the vendor's compiler up for `graph`, and return the `backend=` and any `options=` that select it."""

    def unavailable(self, context: Context) -> str | None:
        serves = probes.LIBRARIES[self.library][0]
        wrong_device = f"it compiles for {serves}, not {context.place.type}" if context.place.type != serves else None
        return probes.library_problem(self.library) or wrong_device

    def compile(self, graph: GraphModule, inputs: Sequence[Any], context: Context) -> Callable[..., Any]:
        expand_fused(graph)
        if context.options.dump_dir is not None:
            context.dump(f"for_{self.name}.txt", graph_text(graph))

        def compile_piece(piece: GraphModule) -> Callable[..., Any]:
            piece = GraphModule(piece, piece.graph)  # Dynamo's own kind writes its code only when first called
            return torch.compile(piece.forward, fullgraph=True, dynamic=False, **self.arguments(piece, context))

        run = _around_custom_ops(graph, compile_piece)
        # A trial call makes the build happen now, where a failure can still become a fallback.
        try:
            with _as_in_a_real_call(inputs), spare_noise(torch.device("cpu")):
                run(*_safe_to_write(graph, inputs))
            synchronize(context.place)  # builds may be asynchronous
        except Exception as error:  # the vendors' errors share no class
            cause = getattr(error, "inner_exception", error)
            said = str(cause).strip().partition("\n")[0]
            raise CompileError(f"the {self.name} compiler failed: {type(cause).__name__}: {said}") from error
        return run


@contextlib.contextmanager
def _as_in_a_real_call(inputs: Sequence[Any]) -> Iterator[None]:
    """Under other modes than the trial's, the vendor would build again."""
    inference = any(isinstance(value, torch.Tensor) and value.is_inference() for value in inputs)
    with torch.inference_mode(inference), torch.no_grad(), private_capture.DisableAutocast():
        yield


def _around_custom_ops(graph: GraphModule, compile_piece: Callable[[GraphModule], Any]) -> Callable[..., Any]:
    """A vendor has no lowering for a boundary or a named attention kernel: they run as they are, between pieces."""
    pieces: dict[Node, int] = {}
    piece = 0  # odd ones are the custom ops
    for node in graph.graph.nodes:
        custom = _is_custom(node) or (node.target is operator.getitem and _is_custom(node.args[0]) and piece % 2 == 1)
        pieces[node] = piece = piece + (custom != piece % 2)
    if not any(index % 2 for index in pieces.values()):
        return compile_piece(graph)
    whole = split_module(graph, graph, pieces.__getitem__, keep_original_order=True)
    for name, part in whole.named_children():
        if isinstance(part, GraphModule) and not any(map(_is_custom, part.graph.nodes)):
            vars(whole)[name] = compile_piece(part)
    return whole.forward


def _is_custom(node: Node) -> bool:
    if isinstance(node.target, private.HigherOrderOperator):
        return node.target.name().startswith("auto_functionalized")
    return isinstance(node.target, private.OpOverload) and node.target.namespace not in ("aten", "prims")


def _safe_to_write(graph: GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """`inputs`, with a copy of each one that the graph updates."""
    written = {node.args[0] for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)}
    arguments = graph.graph.find_nodes(op="placeholder")
    return [value.clone() if node in written else value for node, value in zip(arguments, inputs, strict=True)]
