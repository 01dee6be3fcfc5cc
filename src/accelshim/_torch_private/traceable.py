"""Two harmless things that Dynamo refuses to trace, both of which PEFT's DoRA does. Import this only to trace."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._dynamo.variables import ConstantVariable, ConstDictVariable, GetAttrVariable, TorchInGraphFunctionVariable


@contextlib.contextmanager
def tracing_more() -> Iterator[None]:
    """Hold Dynamo's lock."""
    with contextlib.ExitStack() as stack:
        for owner, around in (GetAttrVariable, _on_module_name), (ConstDictVariable, _clear_empty):
            wrapper = functools.partialmethod(around, owner.call_method)
            stack.enter_context(mock.patch.object(owner, "call_method", wrapper))
        yield


def _on_module_name(variable: Any, original: Callable[..., Any], tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """The `__module__` of one of torch's classes is a constant string."""
    if variable.name == "__module__" and isinstance(variable.obj, TorchInGraphFunctionVariable):
        return ConstantVariable.create(variable.obj.value.__module__).call_method(tx, name, args, kwargs)
    return original(variable, tx, name, args, kwargs)


def _clear_empty(variable: Any, original: Callable[..., Any], tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Clearing a dict that is guarded to be empty is no side effect."""
    if name == "clear" and not (args or kwargs or variable.items):
        variable.install_dict_keys_match_guard()
        return ConstantVariable.create(None)
    return original(variable, tx, name, args, kwargs)
