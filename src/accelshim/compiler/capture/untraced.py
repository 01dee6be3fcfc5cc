"""Guards on the code that a program rests on although Dynamo did not look inside it.

That code ran once, on fake tensors, or not at all. So it must be a trusted library's, and stay as it is. Code that is
not, and could not be traced either, raises CompileError: the module that holds it then runs as Python.
"""

from __future__ import annotations

import contextlib
import re
import types
from typing import Any

import torch

from accelshim._torch_private import capture as private
from accelshim._torch_private import kernels
from accelshim.base.errors import CompileError
from accelshim.compiler.capture.callees import callees, is_followed, must_be_traced
from accelshim.compiler.capture.guard_collector import GuardCollector, has_fingerprint

_GLOBAL = re.compile(r"G\['(\w+)'\](?:(?:\.\w+)+|\['\w+'\])")  # Dynamo's name for a global of a module, or a builtin


def guard_functions(guards: GuardCollector, touched: Any) -> None:
    """Those that became a node of the graph or a constant, and those that a stand-in replaced."""
    sources = {id(function): source for function, source in touched.opaque if source is not None}
    for function in {id(function): function for function, _ in touched.opaque}.values():
        if is_followed(function):
            guards.add(f"callees({_path(guards, function, sources.get(id(function)))})")
        if isinstance(function, types.FunctionType) and must_be_traced(function):
            raise CompileError(f"Dynamo runs {function.__qualname__} without looking into it")
    for owner, names in dict.fromkeys(touched.replaced):
        guards.add(f"callees({guards.constant(owner)}, {names!r})")


def guard_library_globals(guards: GuardCollector, touched: Any) -> None:
    """Dynamo takes the builtins and the standard library's globals for constants, but they can be assigned to."""
    for value, source in {source: (value, source) for value, source in touched.values if source is not None}.values():
        if not (callable(value) or type(value) in (bool, int, float, str)):
            continue
        if _is_unguarded_global(guards, source) and has_fingerprint(value):
            with contextlib.suppress(CompileError):  # Dynamo's own helpers have sources that lead nowhere
                if guards.evaluate(path := guards.path(source)) is value:
                    guards.add(f"{path}.__code__" if isinstance(value, types.FunctionType) else path)


def guard_tensor_methods(guards: GuardCollector, touched: Any, graph: torch.fx.GraphModule) -> None:
    """Those that the code uses by name or as an operator. One of the user's that was traced is not among them."""
    names = set(touched.tensor_members)
    for node in graph.graph.nodes:
        if node.op == "call_method":
            names.add(node.target)
        elif node.op == "call_function" and getattr(node.target, "__module__", "") == "_operator":
            names |= {f"__{side}{node.target.__name__.rstrip('_')}__" for side in ("", "r")}
    listed = " ".join(sorted(name for name in names if hasattr(torch.nn.Parameter, name)))
    if name := callees(torch.nn.Parameter, listed).replacement:  # a look-up on that class passes through Tensor too
        raise CompileError(f"a tensor's method, or what it calls, is replaced where Dynamo cannot see it ({name})")
    guards.add(f"callees(modules['torch.nn.parameter'].Parameter, {listed!r})")


def guard_operators(guards: GuardCollector, graph: torch.fx.GraphModule) -> str | None:
    """Returns the name of a composite operator of an extension, whose parts no other process can check."""
    if replaced := kernels.replaced():
        raise CompileError(f"a kernel of torch's is replaced from Python ({replaced[0]})")
    guards.add("replaced_kernels()")
    found = None
    for node in graph.graph.nodes:
        packet = getattr(node.target, "overloadpacket", node.target)
        if isinstance(packet, private.OpOverloadPacket) and not str(packet).startswith(("aten.", "prims.", "_c10d")):
            for op in filter(kernels.is_composite, (getattr(packet, name) for name in packet.overloads())):
                if kernels.is_composite_in_python(op):
                    raise CompileError(f"the operator {packet} is a composite of Python code, which cannot be checked")
                found = str(packet)
    return found


def _is_unguarded_global(guards: GuardCollector, source: Any) -> bool:
    """Dynamo's own modules and ours do not count, since eager runs neither."""
    if (found := _GLOBAL.fullmatch(source.name)) is None:
        return False
    if (module := guards.imports.get(found[1])) is None:
        return found[1].startswith("__builtins_dict__")
    is_unguarded = private.skips_guards(source) or guards.is_fixed(source.name)
    return is_unguarded and not module.startswith(("torch._dynamo", "accelshim"))


def _path(guards: GuardCollector, function: Any, source: Any) -> str:
    with contextlib.suppress(CompileError, NotImplementedError):
        has_source = source is not None and not guards.is_fixed(source.name)
        if has_source and guards.evaluate(path := guards.path(source)) is function:
            return path
    return guards.constant(function)
