"""Lets traced code ask where a value comes from, with no guard on the value. Import this only to trace."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any

from torch._dynamo.variables import ConstantVariable, UserFunctionVariable

from accelshim._torch_private.misses import wrapping
from accelshim._torch_private.modules import is_attribute

_OF_A_MODULE = re.compile(r"L\['module'\](?:\._modules\['\w+'\])*\.(\w+)")


def telling_attributes() -> contextlib.AbstractContextManager[None]:
    """Answer `is_attribute`. Hold Dynamo's lock."""

    def call(variable: Any, original: Callable[..., Any], tx: Any, args: Any, kwargs: Any) -> Any:
        if variable.fn is not is_attribute:
            return original(variable, tx, args, kwargs)
        value, names = args
        found = value.source is not None and _OF_A_MODULE.fullmatch(value.source.name)
        return ConstantVariable.create(bool(found) and found[1] in names.as_python_constant())  # type: ignore[index]

    return wrapping((UserFunctionVariable, "call_function", call))
