"""Lets traced code ask where a value comes from, with no guard on the value. Import this only to trace."""

from __future__ import annotations

import contextlib
import inspect
import operator
import re
from collections.abc import Callable
from typing import Any

from torch._dynamo.variables import BuiltinVariable, ConstantVariable, UserDefinedObjectVariable, UserFunctionVariable

from accelshim._torch_private.misses import wrapping
from accelshim._torch_private.modules import is_attribute

_OF_A_MODULE = re.compile(r"L\['module'\](?:\._modules\['\w+'\])*\.(\w+)")
_SUBSCRIPTS: dict[Any, str] = {operator.getitem: "__getitem__", operator.setitem: "__setitem__"}


def telling_attributes() -> contextlib.AbstractContextManager[None]:
    """Answer `is_attribute`. Hold Dynamo's lock."""

    def call(variable: Any, original: Callable[..., Any], tx: Any, args: Any, kwargs: Any) -> Any:
        if variable.fn is not is_attribute:
            return original(variable, tx, args, kwargs)
        value, names = args
        return ConstantVariable.create(_attribute_name(value) in names.as_python_constant())

    def subscript(variable: Any, original: Callable[..., Any], tx: Any, args: Any, kwargs: Any) -> Any:
        """Dynamo would read the index, and so guard on it, before the object's own method gets it."""
        if (name := _SUBSCRIPTS.get(variable.fn)) and len(args) > 1 and _attribute_name(args[1]):
            owner = args[0].realize()
            if type(owner) is UserDefinedObjectVariable and inspect.isfunction(getattr(owner.value_type, name, None)):
                return owner.call_method(tx, name, list(args[1:]), kwargs)
        return original(variable, tx, args, kwargs)

    return wrapping((UserFunctionVariable, "call_function", call), (BuiltinVariable, "call_function", subscript))


def _attribute_name(value: Any) -> str | None:
    found = _OF_A_MODULE.fullmatch(value.source.name) if value.source is not None else None
    return found[1] if found else None
