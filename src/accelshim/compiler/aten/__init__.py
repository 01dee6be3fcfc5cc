"""From Dynamo's graph of torch calls to a functional graph of ATen ops, in one pass over fake tensors."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.nn.attention import sdpa_kernel

from accelshim._torch_private import aten as private
from accelshim.base.errors import AccelError, CompileError
from accelshim.base.options import Options
from accelshim.base.reasons import Cause, Reason
from accelshim.compiler.aten.decompositions import decompositions
from accelshim.compiler.aten.fakes import on_fakes
from accelshim.compiler.aten.higher_order import record_whole, spelling
from accelshim.compiler.aten.operators import live_nodes
from accelshim.compiler.aten.recorder import Recorder
from accelshim.compiler.aten.subscripts import without_scalar_tensors
from accelshim.compiler.aten.tape import Tape
from accelshim.compiler.program import Origin
from accelshim.compiler.program.sizes import SYMBOLIC

TakesWhole = Callable[[str, Sequence[Any]], bool]  # a target's method of that name

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


def to_aten(
    graph: GraphModule, fake_inputs: Sequence[Any], options: Options, takes_whole: TakesWhole | None = None
) -> GraphModule:
    """The ATen graph, with the same placeholders and a flat tuple of outputs.

    Every node has `meta["val"]` and `meta["origin"]`. An input that is written to ends with one `aten.copy_`, after all
    reads. Autocast's casts are in the graph, so it must run with autocast off.
    """
    tape = Tape()
    recorder = Recorder(tape, decompositions(options))
    examples = [*fake_inputs, *(node.meta.get("example_value") for node in graph.graph.nodes)]
    mode = next((x.fake_mode for x in examples if isinstance(x, private.FakeTensor)), None) or private.FakeTensorMode()
    values: dict[Node, Any] = {}
    autocasts: list[Any] = []
    with contextlib.ExitStack() as stack:
        for context in (torch.no_grad(), private.BelowAutograd(), mode, on_fakes(fake_inputs)):
            stack.enter_context(context)
        if any(getattr(node.target, "__module__", None) == sdpa_kernel.__module__ for node in graph.graph.nodes):
            stack.enter_context(sdpa_kernel(private.sdpa_backends()))  # a failed trace must not leave its choice set
        if mode.shape_env is not None:
            stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        stack.callback(lambda: [private.exit_autocast(entered) for entered in reversed(autocasts)])
        for node, fake in zip(graph.graph.find_nodes(op="placeholder"), fake_inputs, strict=True):
            values[node] = tape.placeholder(node.name, fake)
        for node in graph.graph.nodes:
            if node.op == "output":
                tape.finish(_flat(map_arg(node.args, values.__getitem__)))
            elif node.op != "placeholder":
                tape.origin = origin_of(node)
                values[node] = _run(graph, node, values, recorder, takes_whole)
                if node.target is private.enter_autocast:
                    autocasts.append(values[node])
                elif node.target is private.exit_autocast:
                    autocasts.pop()
    live = live_nodes(tape.graph)
    for node in reversed(tape.graph.nodes):
        if node not in live:
            tape.graph.erase_node(node)
    return private.LazyGraphModule(tape.constants, tape.graph)


def origin_of(node: Node) -> Origin:
    """The module path and source line of a node, whether Dynamo or we made it."""
    if "origin" in node.meta:
        return node.meta["origin"]
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return Origin(_module_path(paths[-1]) if paths else "", _source_line(node.meta.get("stack_trace") or ""))


@functools.lru_cache(maxsize=1024)
def _module_path(source: str) -> str:
    """`L['self']._modules['ff'].net[0]` gives `ff.net.0`."""
    return ".".join(
        [word for word in re.findall(r"\w+", source) if word not in ("_modules", "__dict__", "getattr")][2:]
    )


@functools.lru_cache(maxsize=1024)
def _source_line(stack_trace: str) -> str:
    frames = _FRAME.findall(stack_trace)
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)] or frames
    return ":".join(frames[-1]) if frames else ""


def _flat(item: Any) -> list[Any]:
    return [leaf for part in item for leaf in _flat(part)] if isinstance(item, tuple | list) else [item]


def _run(
    graph: GraphModule, node: Node, values: dict[Node, Any], recorder: Recorder, takes_whole: TakesWhole | None
) -> Any:
    args: Any
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    target: Any = node.target
    example = node.meta.get("example_value")
    try:
        if node.op == "call_method" and target == "item" and isinstance(example, SYMBOLIC):
            return recorder.tape.item(args[0], example)  # Dynamo's own symbol, which its guards can speak of
        if node.op in ("get_attr", "call_module"):
            target = functools.reduce(getattr, target.split("."), graph)
        if node.op == "get_attr":
            return recorder.tape.constant(target) if isinstance(target, torch.Tensor) else target
        if isinstance(target, private.HigherOrderOperator) and takes_whole and takes_whole(target.name(), args):
            return record_whole(recorder, target, args)
        with recorder:
            if node.op == "call_method":
                return getattr(args[0], target)(*args[1:], **kwargs)
            if target in (operator.getitem, operator.setitem) and isinstance(args[0], torch.Tensor):
                args = (*without_scalar_tensors(*args[:2]), *args[2:])
            return spelling(target)(*args, **kwargs)
    except Exception as error:
        reason = str(error) if isinstance(error, AccelError) else f"{type(error).__name__}: {error}"
        name = getattr(target, "__name__", target)
        cause = error.reason.cause if isinstance(error, CompileError) else Cause.UNSUPPORTED
        raise CompileError(Reason(cause, f"Could not trace {name}{recorder.tape.origin.at}: {reason}")) from error
