"""`torch.compile(module, backend="accelshim")`. Here Dynamo does the guarding, and hands us one graph at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from accelshim._torch_private import capture as private
from accelshim.base.errors import CompileError, OptionError, StrictError
from accelshim.base.ledger import Ledger
from accelshim.base.options import Options
from accelshim.compiler.backend import Compiler
from accelshim.compiler.overlap import check_overlap
from accelshim.compiler.targets import warn_once
from accelshim.dispatch.torch_state import NEEDS_GRADIENTS, need_gradients


def backend(
    graph: GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are those of `enable_accel`. A `mode` tunes Inductor, and means nothing here."""
    settings = Options.parse(options or {})
    if settings.batch_buckets or settings.sequence_buckets or settings.package:
        raise OptionError("Buckets and packages work on a whole model, not on one graph. Use enable_accel for them.")
    compiler = Compiler(settings, Ledger())
    if not compiler.options.compile:
        return graph.forward
    private.guard_attention_switches()
    if reason := _why_eager(graph):
        warn_once(f"accelshim left a graph eager: {reason}.")
        return graph.forward
    eager = GraphModule(graph, graph.graph.__deepcopy__()).forward  # compiling changes what `graph` returns

    def fall_back(fallbacks: Sequence[tuple[str, str]]) -> None:
        if compiler.options.strict:
            raise StrictError.listing(fallbacks)
        for where, reason in fallbacks:
            warn_once(f"accelshim did not compile {where}: {reason}")

    try:
        compiled = compiler.compile(graph, inputs, "graph")
    except CompileError as error:
        fall_back([("graph", str(error))])
        return eager

    def run(*args: Any) -> Any:
        try:
            if compiled.updated:
                check_overlap(compiled, args)
            loaded = compiled.loaded(args, "graph")
        except CompileError as error:
            fall_back([("graph", str(error))])
            return eager(*args)
        if loaded.fallbacks:
            fall_back(loaded.located_fallbacks("graph"))
        return compiled.run(loaded, args)

    return run


def _why_eager(graph: GraphModule) -> str | None:
    modes = [torch.is_grad_enabled()]
    modes += [
        bool(node.args[0]) for node in graph.graph.find_nodes(op="call_function", target=private.set_grad_enabled)
    ]
    if modes[-1] != modes[0]:
        return "it switches gradient mode for the code after it"
    results = (node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes)
    return NEEDS_GRADIENTS if any(modes) and need_gradients(results) else None
