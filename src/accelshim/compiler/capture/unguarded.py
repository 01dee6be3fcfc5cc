"""What traced code depends on with no guard of Dynamo's to say so."""

from __future__ import annotations

import os
import sys
import types
from collections.abc import Collection, Iterable

import torch

TENSOR = "modules['torch'].Tensor"


def tensor_methods(graph: torch.fx.GraphModule) -> list[str]:
    """Those that the graph calls, by name or as an operator."""
    names = {node.target for node in graph.graph.nodes if node.op == "call_method"}
    functions = (node.target for node in graph.graph.nodes if node.op == "call_function")
    names |= {f"__{f.__name__.rstrip('_')}__" for f in functions if getattr(f, "__module__", "") == "_operator"}
    return [name for name in sorted(names) if callable(getattr(torch.Tensor, name, None))]


def versions(modules: Iterable[str]) -> list[str]:
    """An expression for the version of each package that holds one of these modules."""
    packages = sorted({module.partition(".")[0] for module in modules} - {"accelshim"})
    versioned = (name for name in packages if isinstance(getattr(sys.modules.get(name), "__version__", None), str))
    return [f"str(modules[{name!r}].__version__)" for name in versioned]


def environment(traced: Collection[types.CodeType], read: Iterable[object]) -> list[str]:
    """If the code called `os.getenv`: an expression for each variable that it could have named."""
    if os.getenv.__code__ not in traced:
        return []
    values = [*read, *(constant for code in traced for constant in code.co_consts)]
    names = {value for value in values if type(value) is str and value.isidentifier()}
    return [f"modules['os'].environ.get({name!r})" for name in sorted(names)]
