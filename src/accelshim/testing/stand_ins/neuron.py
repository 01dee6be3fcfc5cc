"""The stand-in for `torch_neuronx`.

It refuses dynamic shapes, custom ops, grouped matmuls, and a sort or a top-k past the size limit. It reads the name of
its cache folder once.
"""

from __future__ import annotations

import functools
import hashlib
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from accelshim._torch_private import devices as private
from accelshim.testing.stand_ins.log import Log, add_module, custom_ops, has_dynamic_shapes

_SORT_LIMIT = 16384


class NEFFCompilationError(Exception):
    pass


class NEFFExecutionError(Exception):
    pass


def install(log: Log) -> None:
    state = {"model_name": "model"}

    @functools.cache  # the runtime reads it once
    def cache_folder() -> str | None:
        return os.environ.get("TORCH_NEURONX_NEFF_CACHE_DIR")

    def backend(graph: torch.fx.GraphModule, inputs: Sequence[Any], options: Any = None, mode: Any = None) -> Any:
        if mode is not None:
            warnings.warn(f"The neuron backend ignores mode={mode!r}", stacklevel=2)
        if has_dynamic_shapes(inputs):
            raise NEFFCompilationError("dynamic shapes are not supported: compile with dynamic=False")
        for name in (*custom_ops(graph), *(str(node.target) for node in graph.graph.nodes if _is_unsupported(node))):
            raise NEFFCompilationError(f"{name} has no lowering")
        name = (options or {}).get("model_name", state["model_name"])
        return log.build("neuron", graph, model_name=name, cached=_was_built(cache_folder(), graph, inputs))

    add_module("torch_neuronx")
    add_module(
        "torch_neuronx.neuron_dynamo_backend",
        set_model_name=lambda name: state.update(model_name=name),
        NEFFCompilationError=NEFFCompilationError,
        NEFFExecutionError=NEFFExecutionError,
    )
    private.register_backend(backend, name="neuron")


def _is_unsupported(node: Any) -> bool:
    name = getattr(getattr(node.target, "overloadpacket", node.target), "__name__", node.target)
    if node.op not in ("call_function", "call_method") or name not in ("sort", "argsort", "topk"):
        return node.op == "call_function" and "grouped_mm" in name
    size = max(node.args[0].meta["example_value"].shape, default=1)
    return size >= _SORT_LIMIT if name == "topk" else size > _SORT_LIMIT


def _was_built(folder: str | None, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Look for the graph's binary, and leave one. With no folder set, nothing outlives the process."""
    if folder is None:
        return False
    text = graph.code + repr([(value.shape, value.dtype) for value in inputs if isinstance(value, torch.Tensor)])
    binary = Path(folder, hashlib.sha256(text.encode()).hexdigest() + ".neff")
    found = binary.exists()
    binary.parent.mkdir(parents=True, exist_ok=True)
    binary.write_text(text)
    return found
