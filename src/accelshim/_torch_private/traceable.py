"""Harmless things that Dynamo cannot trace by itself. Import this only to trace."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    ConstDictVariable,
    DeletedVariable,
    GetAttrVariable,
    NumpyNdarrayVariable,
    SymNodeVariable,
    TensorVariable,
    TorchInGraphFunctionVariable,
)
from torch._dynamo.variables.builder import VariableBuilder, wrap_fx_proxy

from accelshim._torch_private.misses import wrapping


def tracing_more() -> contextlib.AbstractContextManager[None]:
    """Hold Dynamo's lock."""
    return wrapping(
        (GetAttrVariable, "call_method", _on_module_name),
        (GetAttrVariable, "call_method", _delete_from_vars),
        (ConstDictVariable, "call_method", _clear_empty),
        (BuiltinVariable, "call_function", _tensor_is_no_text),
        (TorchInGraphFunctionVariable, "call_function", _arange_from_tensor),
        (TorchInGraphFunctionVariable, "call_function", _check_by_guard),
        (VariableBuilder, "_wrap", _note_numpy_bool),
        (NumpyNdarrayVariable, "as_python_constant", _numpy_bool),
    )


def _note_numpy_bool(builder: Any, original: Callable[..., Any], value: Any) -> Any:
    """Comparing with a numpy number gives numpy's bool, which Dynamo takes for an array and so cannot branch on."""
    variable = original(builder, value)
    if type(value) is np.bool_ and isinstance(variable, NumpyNdarrayVariable):
        variable.as_proxy().node.meta["numpy_bool"] = value, builder.source
    return variable


def _numpy_bool(variable: Any, original: Callable[..., Any]) -> Any:
    if (noted := variable.as_proxy().node.meta.get("numpy_bool")) is None:
        return original(variable)
    value, source = noted
    install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
    return value


def _arange_from_tensor(variable: Any, original: Callable[..., Any], tx: Any, args: Any, kwargs: Any) -> Any:
    """`arange(start, start + n)` has n elements whatever the tensor `start` holds, as for positions after a cache."""
    if variable.value is torch.arange and len(args) == 2 and all(arg.python_type() is torch.Tensor for arg in args):
        start, end = (arg.as_proxy().node for arg in args)
        is_sum = end.target is operator.add and end.args[0] is start and _is_count(end.args[1])
        is_fresh = all(node.op == "placeholder" or node.target is getattr for node in _after(end))  # so not written to
        if is_sum and is_fresh and (args[0].dtype, args[0].ndim) == (torch.int64, 0):
            named = {name: value.as_python_constant() for name, value in kwargs.items()}
            if named.get("dtype", torch.int64) is torch.int64:
                steps = tx.output.create_proxy("call_function", torch.arange, (end.args[1],), named)
                return wrap_fx_proxy(tx, steps).call_method(tx, "add", args[:1], {})
    return original(variable, tx, args, kwargs)


def _check_by_guard(variable: Any, original: Callable[..., Any], tx: Any, args: Any, kwargs: Any) -> Any:
    """A `torch._check` of sizes that holds becomes a guard. Dynamo would leave an assertion in the graph."""
    condition = args[0].realize() if variable.value is torch._check and args else None
    if isinstance(condition, SymNodeVariable) and condition.python_type() is bool and condition.sym_num.node.hint:
        condition.evaluate_expr(tx.output)
        return ConstantVariable.create(None)
    return original(variable, tx, args, kwargs)


def _is_count(value: Any) -> bool:
    return isinstance(value.meta.get("example_value"), torch.SymInt) if hasattr(value, "meta") else type(value) is int


def _after(node: Any) -> list[Any]:
    return [other for other in node.graph.nodes if other > node]


def _on_module_name(variable: Any, original: Callable[..., Any], tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """The `__module__` of one of torch's classes is a constant string."""
    if variable.name == "__module__" and isinstance(variable.obj, TorchInGraphFunctionVariable):
        return ConstantVariable.create(variable.obj.value.__module__).call_method(tx, name, args, kwargs)
    return original(variable, tx, name, args, kwargs)


def _delete_from_vars(variable: Any, original: Callable[..., Any], tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """`del obj.__dict__[key]`, for a key that this trace has set. Later releases of torch have their own way."""
    if (variable.name, name) == ("__dict__", "__delitem__") and args[0].is_python_constant():
        key, effects = args[0].as_python_constant(), tx.output.side_effects
        stores = effects.store_attr_mutations.get(variable.obj, {})
        if key in stores and not isinstance(stores[key], DeletedVariable):
            effects.store_attr(variable.obj, key, DeletedVariable())
            return ConstantVariable.create(None)
    return original(variable, tx, name, args, kwargs)


def _tensor_is_no_text(variable: Any, original: Callable[..., Any], tx: Any, args: Any, kwargs: Any) -> Any:
    """`tensor == "text"` is false, as where a cache holds a tensor or a marker."""
    compares_tensor = (
        variable.fn in (operator.eq, operator.ne) and len(args) == 2 and isinstance(args[0], TensorVariable)
    )
    if compares_tensor and args[1].is_python_constant() and type(args[1].as_python_constant()) is str:
        return ConstantVariable.create(variable.fn is operator.ne)
    return original(variable, tx, args, kwargs)


def _clear_empty(variable: Any, original: Callable[..., Any], tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Clearing a dict that is guarded to be empty is no side effect."""
    if name == "clear" and not (args or kwargs or variable.items):
        variable.install_dict_keys_match_guard()
        return ConstantVariable.create(None)
    return original(variable, tx, name, args, kwargs)
