"""Modules that hold a weight as quantized bytes, and show its values to their own code. `load_gguf` makes these.

The bytes are the parameter, under the weight's name. The attribute of that name gives the values: in a trace, as an op
that a target can fuse into their reader; and in eager code, as a tensor that is unpacked where it is used.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from accelshim._torch_private import devices as private
from accelshim._torch_private.modules import own_weights
from accelshim.base.errors import AccelError
from accelshim.compiler import fused_ops
from accelshim.compiler.program.formats import FORMATS
from accelshim.compiler.unpacking import unpacked

_CHUNK_VALUES = 1 << 20  # unpacked at a time in eager code
_METADATA = {"dtype", "device", "shape", "ndim", "size", "dim", "numel", "__len__", "is_floating_point", "layout"}
_METADATA |= {"requires_grad", "is_cuda", "is_cpu", "is_meta", "grad_fn"}


def show_values(module: torch.nn.Module, name: str, format: str, dtype: torch.dtype, is_transposed: bool) -> None:
    """The module's parameter `name` holds bytes of this format. With `is_transposed`, a row is a column of it."""
    place = own_weights(module)[name].device
    formats = vars(module).setdefault("packed_formats", {})
    formats[name] = format, is_transposed
    module.register_buffer("packed_like", torch.empty(0, dtype=dtype, device=place), persistent=False)  # follows `to`
    cls: Any = type(module)
    module.__class__ = _packed_class(getattr(cls, "dense_class", cls), tuple(formats))


@functools.cache
def _packed_class(dense: type, names: tuple[str, ...]) -> type:
    members: dict[str, Any] = {name: _values_of(name) for name in names}
    members |= {"dense_class": dense, "__reduce_ex__": _reduce, "__module__": __name__}
    return type(f"Packed{dense.__name__}", (dense,), members)


def _reduce(module: Any, protocol: int) -> tuple[Any, ...]:
    return _new, (module.dense_class, tuple(module.packed_formats)), module.__getstate__()


def _new(dense: type, names: tuple[str, ...]) -> Any:
    return object.__new__(_packed_class(dense, names))


def _values_of(name: str) -> property:
    def values(module: Any) -> torch.Tensor:
        data = own_weights(module)[name]
        if data.dtype != torch.uint8:  # the user has put a dense weight in its place
            return data
        (format, is_transposed), dtype = module.packed_formats[name], module.packed_like.dtype
        if torch.compiler.is_dynamo_compiling():
            weight = fused_ops.unpack(data, None, format, False, dtype)
            return weight.T if is_transposed else weight
        return _Values.of(data, format, dtype, is_transposed)

    return property(values)


class _Values(torch.Tensor):
    """It has the weight's shape and type, and no memory."""

    packed: torch.Tensor
    format: str
    is_transposed: bool

    @classmethod
    def of(cls, packed: torch.Tensor, format: str, dtype: torch.dtype, is_transposed: bool) -> _Values:
        record = FORMATS[format]
        shape = (*packed.shape[:-1], packed.shape[-1] // record.bytes * record.values)
        self = packed.new_empty((), dtype=dtype).expand(shape[::-1] if is_transposed else shape).as_subclass(cls)
        self.packed, self.format, self.is_transposed = packed, format, is_transposed
        return self

    def rows(self, packed: torch.Tensor) -> torch.Tensor:
        return unpacked(packed, None, self.format, False, self.dtype)

    def chunks(self) -> tuple[torch.Tensor, ...]:
        return self.packed.split(max(1, _CHUNK_VALUES // math.prod(self.shape[1:])))

    def whole(self) -> torch.Tensor:
        values = torch.cat([self.rows(chunk) for chunk in self.chunks()])
        return values.T if self.is_transposed else values

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, verb = kwargs or {}, function.__name__
        name = function.__self__.__name__ if verb == "__get__" else verb  # type: ignore[attr-defined]
        if name in _METADATA:
            return torch.Tensor.__torch_function__(function, (), args, kwargs)
        if name in ("data", "detach"):
            return args[0]
        writes = name in ("__set__", "__setitem__") or (name.endswith("_") and not name.endswith("__"))
        if (writes and isinstance(args[0] if args else kwargs.get("tensor"), cls)) or isinstance(
            kwargs.get("out"), cls
        ):
            raise AccelError(
                "This weight is packed, and its values cannot be written to. Leave a LoRA unmerged, or put a dense "
                "weight in its place: layer.weight = torch.nn.Parameter(layer.weight.clone())"
            )
        if len(args) > 1 and isinstance(weight := args[1], cls) and not weight.is_transposed:
            if function is F.linear and len(args) == 3:
                output = torch.cat([F.linear(args[0], weight.rows(chunk)) for chunk in weight.chunks()], -1)
                return output if args[2] is None else output + args[2]
            if function is F.embedding and kwargs.get("max_norm") is None:
                return weight.rows(F.embedding(args[0], weight.packed))
        args, kwargs = private.tree_map_only(cls, cls.whole, (args, kwargs))
        return function(*args, **kwargs)
