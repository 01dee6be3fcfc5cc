"""Tracing the code around some modules without tracing those. Import this only to trace."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables import (
    ConstantVariable,
    ListVariable,
    TorchInGraphFunctionVariable,
    UnspecializedNNModuleVariable,
)

from accelshim._torch_private.misses import wrapping

_LIBRARY = torch.library.Library("accelshim", "FRAGMENT")
_LIBRARY.define("opaque_call(str source, str arguments, Tensor[] tensors) -> Tensor")
torch.library.register_fake("accelshim::opaque_call", lambda _, __, xs: xs[0].new_empty(xs[0].shape), lib=_LIBRARY)


def opaque_calls(
    kind: type, holder: type, may_change: object, check: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    """Record each call of a module of this `kind` as one `accelshim.opaque_call`, which gives a tensor like its first.

    The operator has Dynamo's expression for the module; the arguments as JSON, each as [kind, contents]; and the
    tensors. One argument is a `holder`, whose method `hand_over` is traced, and adds its tensors at the end.

    The module will be traced apart, so the trace fails if the code around it has changed any object but `may_change`,
    or if `check` raises. Hold Dynamo's lock.
    """

    def call(variable: Any, original: Callable[..., Any], tx: Any, args: Any, kwargs: Any) -> Any:
        if not isinstance(variable.value, kind):
            return original(variable, tx, args, kwargs)
        tensors: list[Any] = []
        holders: list[Any] = []

        def encode(part: Any) -> list[Any]:
            cls = (part := part.realize()).python_type()
            if issubclass(cls, torch.Tensor):
                tensors.append(part)
                return ["tensor", len(tensors) - 1]
            if cls is holder:
                holders.append(part)
                return ["holder", None]
            if cls in (tuple, list):
                return [cls.__name__, [*map(encode, part.unpack_var_sequence(tx))]]
            if cls is dict:
                return named(part.keys_as_python_constant())
            if cls in (type(None), bool, int, float, str) and part.is_python_constant():
                return ["constant", part.as_python_constant()]
            raise NotImplementedError(f"a block is given a {cls.__name__}")

        def named(parts: dict[Any, Any]) -> list[Any]:
            if any(type(name) is not str for name in parts):
                raise NotImplementedError("a block is given a dict whose keys are not text")
            return ["dict", {name: encode(part) for name, part in parts.items()}]

        arguments = json.dumps(["tuple", [["tuple", [*map(encode, args)]], named(kwargs)]])
        if variable.source is None or len(holders) != 1 or not tensors:
            raise NotImplementedError("a block is not called with a hidden state and a cache")
        check()
        for changed in tx.output.side_effects._get_modified_vars():
            if changed.source is not None and getattr(changed, "value", None) is not may_change:
                raise NotImplementedError(f"it changes {changed.source.name} before it calls a block")
        tensors += holders[0].call_method(tx, "hand_over", [], {}).unpack_var_sequence(tx)
        operands = [*map(ConstantVariable.create, (variable.source.name, arguments)), ListVariable(tensors)]
        return TorchInGraphFunctionVariable(torch.ops.accelshim.opaque_call.default).call_function(tx, operands, {})

    return wrapping((UnspecializedNNModuleVariable, "call_function", call))
