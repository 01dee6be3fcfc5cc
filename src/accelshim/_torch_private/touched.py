"""Records every Python object that a Dynamo trace touches, guarded or not. Import it only to trace."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.source import SkipGuardSource
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.builder import SourcelessBuilder, VariableBuilder
from torch._dynamo.variables.torch import tracing_state_functions

from accelshim._torch_private.misses import GETATTR, wrapping

_HOLDERS = ("fn", "value", "wrapper_obj", "fn_cls", "descriptor")  # where Dynamo's variables keep the real object
_GETTER = re.compile(r"(^|_)(get|is|are|current)_|_(enabled|allowed|available)$")
_ENVIRON = type(os.environ)


@dataclasses.dataclass
class Touched:
    """A source is Dynamo's way to reach an object from the arguments or a module. It guards nothing that lacks one."""

    values: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)  # each with its source, or None
    codes: set[types.CodeType] = dataclasses.field(default_factory=set)  # that Dynamo inlined
    opaque: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)  # what it ran unseen, with the source
    replaced: list[tuple[Any, str]] = dataclasses.field(default_factory=list)  # see `StandIn.replaces`
    tensor_members: set[str] = dataclasses.field(default_factory=set)  # that it read or called, and did not inline
    queries: list[tuple[Any, Any, tuple[Any, ...]]] = dataclasses.field(default_factory=list)  # function, source, args
    environment: set[str | None] = dataclasses.field(default_factory=set)  # None stands for all the variables


@contextlib.contextmanager
def recording() -> Iterator[Touched]:
    """The record is complete when the block ends. Hold Dynamo's lock."""
    touched, made = Touched(), []

    def init(variable: Any, original: Callable[..., None], **keywords: Any) -> None:
        made.append(variable)
        original(variable, **keywords)

    def sourced(builder: Any, original: Callable[..., Any], value: Any) -> Any:
        if not isinstance(value, int | float):  # a number may become a run-time value
            touched.values.append((value, builder.source))
        return original(builder, value)

    def sourceless(original: Callable[..., Any], tx: Any, value: Any) -> Any:
        touched.values.append((value, None))
        return original(tx, value)

    def call_method(tensor: Any, original: Callable[..., Any], tx: Any, name: str, *rest: Any, **more: Any) -> Any:
        touched.tensor_members.add(name)
        return original(tensor, tx, name, *rest, **more)

    def attribute(tensor: Any, original: Callable[..., Any], tx: Any, name: str, *rest: Any) -> Any:
        if not isinstance(vars(torch.Tensor).get(name), types.FunctionType):  # a method counts when it is called
            touched.tensor_members.add(name)
        return original(tensor, tx, name, *rest)

    with wrapping(
        (variables.TensorVariable, "call_method", call_method),
        (variables.TensorVariable, GETATTR, attribute),
        (VariableTracker, "__init__", init),
        (VariableBuilder, "__call__", sourced),
        (SourcelessBuilder, "create", sourceless),
        (InliningInstructionTranslator, "__init__", functools.partial(_enter, touched)),
        (variables.TorchInGraphFunctionVariable, "call_function", functools.partial(_call_in_graph, touched)),
    ):
        yield touched
    for variable in made:
        state = vars(variable)
        source = state.get("source_fn" if "source_fn" in state else "source")
        touched.values += [(state[name], source) for name in _HOLDERS if name in state]
        if state.get("is_constant") is True:  # marked `assume_constant_result`
            touched.opaque.append((state["fn"], source))


def skips_guards(source: Any) -> bool:
    """Dynamo drops the guards on whatever it reads through a global of the standard library."""
    while source is not None and not isinstance(source, SkipGuardSource):
        source = getattr(source, "base", None)
    return source is not None


def _enter(
    touched: Touched, tx: Any, original: Any, parent: Any, code: Any, local: Any, *rest: Any, **more: Any
) -> None:
    original(tx, parent, code, local, *rest, **more)
    touched.codes.add(code)
    if code is _ENVIRON.__getitem__.__code__:
        touched.environment.add(os.fsdecode(local["key"].as_python_constant()))
    elif code in (_ENVIRON.__iter__.__code__, _ENVIRON.__len__.__code__):
        touched.environment.add(None)


def _call_in_graph(touched: Touched, variable: Any, original: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    function, result = variable.value, original(variable, tx, args, kwargs)
    touched.opaque.append((function, variable.source))
    is_getter = _GETTER.search(getattr(function, "__name__", "")) and function not in tracing_state_functions()
    if is_getter and not kwargs and all(isinstance(part, variables.ConstantVariable) for part in (*args, result)):
        touched.queries.append((function, variable.source, tuple(arg.value for arg in args)))
    return result
