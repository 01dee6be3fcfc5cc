"""Answers `torch.compiler.is_compiling()` and its relatives as eager does. Import this only to trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo.variables import (
    ConstantVariable,
    SkipFunctionVariable,
    TorchInGraphFunctionVariable,
    UserFunctionVariable,
)

from accelshim._torch_private.misses import wrapping

Name = tuple[str, str]  # a function's module and its qualified name

_QUESTIONS = (
    *(torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling, torch.compiler.is_exporting),
    *(torch._utils.is_compiling, torch._dynamo.external_utils.is_compiling),
)


@contextlib.contextmanager
def answering_as_eager(is_told: Callable[[Iterable[Name]], bool], always_false: Collection[Name]) -> Iterator[None]:
    """The answer is False unless `is_told(callers)`. Functions in `always_false` are not traced. Hold Dynamo's lock."""

    def ask(variable: Any, original: Callable[..., Any], tx: Any, args: Any, kwargs: Any) -> Any:
        if any(variable.value is question for question in _QUESTIONS) and not is_told(_callers(tx)):
            return ConstantVariable.create(False)
        return original(variable, tx, args, kwargs)

    def call(variable: Any, original: Callable[..., Any], tx: Any, args: Any, kwargs: Any) -> Any:
        function = variable.value if isinstance(variable, SkipFunctionVariable) else variable.fn
        if function is torch._dynamo.mark_static_address:  # a hint for CUDA graphs, which eager branches give
            return ConstantVariable.create(None)
        if (getattr(function, "__module__", ""), getattr(function, "__qualname__", "")) in always_false:
            return ConstantVariable.create(False)
        return original(variable, tx, args, kwargs)

    with (
        wrapping(
            (TorchInGraphFunctionVariable, "call_function", ask),
            (UserFunctionVariable, "call_function", call),
            (SkipFunctionVariable, "call_function", call),
        ),
        mock.patch.object(torch._dynamo.mark_static_address, "_dynamo_forbidden", False),
    ):
        yield


def _callers(tx: Any) -> Iterator[Name]:
    while tx is not None:
        yield str(tx.f_globals.get("__name__")), tx.f_code.co_qualname
        tx = getattr(tx, "parent", None)
