"""What a stand-in was asked to do, and the parts that the stand-ins share."""

from __future__ import annotations

import dataclasses
import importlib.machinery
import sys
import types
from collections.abc import Sequence
from typing import Any

import torch

from accelshim._torch_private import devices as private


@dataclasses.dataclass
class Build:
    """One graph given to a compiler. `settings` are the ones that it acted on; `runs` counts calls of the result."""

    backend: str
    ops: list[str]
    fullgraph: bool
    settings: dict[str, Any]
    runs: int = 0


@dataclasses.dataclass
class Log:
    """Set `ascend_310` to act as that chip, which lacks the fused attention kernel."""

    builds: list[Build] = dataclasses.field(default_factory=list)
    attention_calls: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    ascend_310: bool = False

    def build(self, backend: str, graph: torch.fx.GraphModule, **settings: Any) -> Any:
        """Record a build, and return the function that runs it."""
        ops = [str(node.target) for node in graph.graph.nodes if node.op in ("call_function", "call_method")]
        build = Build(backend, ops, private.Translator.current_tx().one_graph, settings)
        self.builds.append(build)

        def run(*inputs: Any) -> Any:
            build.runs += 1
            return graph.forward(*inputs)

        return run


def add_module(name: str, **contents: Any) -> None:
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(contents, __spec__=importlib.machinery.ModuleSpec(name, None, is_package=True), __path__=[])
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def has_dynamic_shapes(inputs: Sequence[Any]) -> bool:
    return any(isinstance(value, torch.SymInt) for value in inputs)


def custom_ops(graph: torch.fx.GraphModule) -> list[str]:
    names = (getattr(node.target, "namespace", "aten") != "aten" and str(node.target) for node in graph.graph.nodes)
    return [name for name in names if name and not name.startswith("prims.")]


def plain_attention(tensors: Sequence[torch.Tensor], attends: torch.Tensor | None, scale: float) -> torch.Tensor:
    """Heads first. A query that sees no key gets NaN, since no vendor promises better."""
    query, key, value = (tensor.float() for tensor in tensors)
    scores = query @ key.transpose(-2, -1) * scale
    if attends is not None:
        scores = scores.masked_fill(~attends, -torch.inf)
    return (scores.softmax(-1) @ value).to(tensors[0].dtype)
