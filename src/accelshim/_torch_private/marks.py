"""Has Dynamo trace functions that it would run just once, and take on trust. Import this only to trace."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo import trace_rules
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import (
    PolyfilledFunctionVariable,
    TensorVariable,
    TorchInGraphFunctionVariable,
    UserFunctionVariable,
)

from accelshim._torch_private.misses import wrapping


@contextlib.contextmanager
def looking_inside(is_trusted: Callable[[Any], bool], must_be_traced: Callable[[Any], bool]) -> Iterator[None]:
    """`allow_in_graph` counts only on what `is_trusted`. Hold Dynamo's lock.

    A Python function that `must_be_traced` is inlined, even if it is marked `assume_constant_result`, has the name of
    one of torch's, is a method of tensors, or has a substitute from `substitute_in_graph`.
    """

    def is_inlined(function: Any) -> bool:
        return isinstance(function, types.FunctionType) and must_be_traced(function)

    def init(variable: Any, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(variable, *args, **kwargs)
        variable.is_constant = variable.is_constant and not is_inlined(variable.fn)

    def call(variable: Any, original: Callable[..., Any], tx: Any, args: Any, kwargs: Any) -> Any:
        if not is_inlined(variable.value):
            return original(variable, tx, args, kwargs)
        return _inline(tx, variable.value, variable.source, args, kwargs)

    def call_substitute(variable: Any, original: Callable[..., Any], tx: Any, args: Any, kwargs: Any) -> Any:
        function: Any = getattr(variable.wrapped_fn, "__torch_dynamo_original__", None)
        if is_trusted(variable.traceable_fn) or not is_inlined(function):
            return original(variable, tx, args, kwargs)
        return _inline(tx, function, variable.source if variable.fn is function else None, args, kwargs)

    def call_method(tensor: Any, original: Callable[..., Any], tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        method = vars(torch.Tensor).get(name)
        if not is_inlined(method) or inspect.getattr_static(tensor.python_type(), name) is not method:
            return original(tensor, tx, name, args, kwargs)
        source = AttrSource(AttrSource(tx.import_source("torch"), "Tensor"), name)
        return _inline(tx, method, source, [tensor, *args], kwargs)

    is_allowed = trace_rules.is_callable_allowed
    with (
        mock.patch.object(trace_rules, "is_callable_allowed", lambda value: is_allowed(value) and is_trusted(value)),
        wrapping(
            (UserFunctionVariable, "__init__", init),
            (TorchInGraphFunctionVariable, "call_function", call),
            (PolyfilledFunctionVariable, "call_function", call_substitute),
            (TensorVariable, "call_method", call_method),
        ),
    ):
        yield


def _inline(tx: Any, function: types.FunctionType, source: Any, args: Any, kwargs: Any) -> Any:
    variable = UserFunctionVariable.create_with_source(function, source) if source else UserFunctionVariable(function)
    return variable.call_function(tx, args, kwargs)
