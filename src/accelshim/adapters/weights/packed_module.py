"""Modules that hold a weight as a file stores it, and show its values to their own code. `load_gguf` makes these.

The stored tensor is the parameter, under the weight's name: quantized bytes, or floats of half the size. The attribute
of that name gives the values: in a trace, as an op that a target can fuse into their reader; and in eager code, as a
tensor that is unpacked where it is used.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from accelshim._torch_private.modules import own_weights
from accelshim.adapters.weights.packed_values import PackedValues
from accelshim.compiler import fused_ops


def show_values(module: torch.nn.Module, name: str, format: str, dtype: torch.dtype, is_transposed: bool) -> None:
    """The module's parameter `name` is stored in this format. With `is_transposed`, a row of bytes is a column."""
    stored = own_weights(module)[name].requires_grad_(False)
    formats = vars(module).setdefault("packed_formats", {})
    formats[name] = format, is_transposed
    cls: Any = type(module)
    if len(formats) == 1:
        _add_dtype(module, torch.empty(0, dtype=dtype, device=stored.device))
    module.__class__ = _packed_class(getattr(cls, "dense_class", cls), tuple(formats))


def _add_dtype(module: torch.nn.Module, empty: torch.Tensor) -> None:
    """`packed_like` has the values' dtype, and follows `module.to`.

    transformers takes a model's dtype from its first floating parameter. So it comes before the stored tensors.
    """
    parameters = dict(module.named_parameters(recurse=False))
    module.register_parameter("packed_like", torch.nn.Parameter(empty, requires_grad=False))
    for name, parameter in parameters.items():
        delattr(module, name)
        module.register_parameter(name, parameter)
    module.register_state_dict_post_hook(_leave_out_of_state)
    module.register_load_state_dict_post_hook(_do_not_miss)


def _leave_out_of_state(module: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    del state[f"{prefix}packed_like"]


def _do_not_miss(module: Any, keys: Any) -> None:
    keys.missing_keys[:] = [key for key in keys.missing_keys if not key.endswith("packed_like")]


@functools.cache
def _packed_class(dense: type, names: tuple[str, ...]) -> type:
    members: dict[str, Any] = {name: _values_of(name) for name in names}
    members |= {"dense_class": dense, "__reduce_ex__": _reduce, "register_parameter": _register, "__module__": __name__}
    return type(f"Packed{dense.__name__}", (dense,), members)


def _register(module: Any, name: str, value: Any) -> None:
    """`a.weight = b.weight` ties the stored tensors."""
    if isinstance(value, PackedValues) and name in module.packed_formats:
        module.packed_formats[name], value = (value.format, value.is_transposed), value.stored
    module.dense_class.register_parameter(module, name, value)


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    return _new, (module.dense_class, tuple(module.packed_formats)), module.__getstate__()


def _new(dense: type, names: tuple[str, ...]) -> Any:
    return object.__new__(_packed_class(dense, names))


def _values_of(name: str) -> property:
    def values(module: Any) -> torch.Tensor:
        data, dtype = own_weights(module)[name], module.packed_like.dtype
        if data.dtype == dtype:  # the user has cast it, or put a dense weight in its place
            return data
        format, is_transposed = module.packed_formats[name]
        if not torch.compiler.is_dynamo_compiling():
            return PackedValues.of(data, format, dtype, is_transposed)
        if data.is_floating_point():
            return data.to(dtype)
        weight = fused_ops.unpack(data, None, format, False, dtype)
        return weight.T if is_transposed else weight

    return property(values)
