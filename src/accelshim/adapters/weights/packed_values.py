"""What eager code gets for a packed weight: a tensor that is unpacked where it is used.

The unpacked values are a temporary, so a write to them would be lost. It raises instead, through any view.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from accelshim._torch_private import devices as private
from accelshim._torch_private.modules import mark_as_parameter, shares_memory, write_count
from accelshim.base.errors import AccelError
from accelshim.compiler.program.formats import FORMATS
from accelshim.compiler.unpacking import unpacked

_CHUNK_VALUES = 1 << 20  # unpacked at a time
_METADATA = {"dtype", "device", "shape", "ndim", "size", "dim", "numel", "__len__", "is_floating_point", "layout"}
_METADATA |= {"requires_grad", "is_cuda", "is_cpu", "is_meta", "grad_fn", "grad", "is_leaf", "__hash__"}
_RAW_MEMORY = {"untyped_storage", "storage", "__dlpack__", "__cuda_array_interface__"}  # writes there cannot be seen
_READ_ONLY = (
    "This weight is packed, and its values cannot be written to. Leave a LoRA unmerged, or put a dense weight in its "
    "place: layer.weight = torch.nn.Parameter(layer.weight.clone())"
)


class _ReadOnly(torch.Tensor):
    """A view of unpacked values."""

    def plain(self) -> torch.Tensor:
        return torch.Tensor.as_subclass(self, torch.Tensor)

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(function)
        if name in _METADATA:
            return torch.Tensor.__torch_function__(function, (), args, kwargs)
        if name in _RAW_MEMORY or (name == "__set__" and isinstance(args[0], _ReadOnly)):
            raise AccelError(_READ_ONLY)
        lent: list[tuple[torch.Tensor, int]] = []

        def lend(tensor: _ReadOnly) -> torch.Tensor:
            with torch.inference_mode(False):  # or the writes to it would not be counted
                values = tensor.plain()
            lent.append((values, write_count(values)))
            return values

        def protect(tensor: torch.Tensor) -> torch.Tensor:
            is_view = any(shares_memory(tensor, values) for values, _ in lent)
            return tensor.as_subclass(_ReadOnly) if is_view else tensor

        args, kwargs = private.tree_map_only(_ReadOnly, lend, (args, kwargs))
        result = function(*args, **kwargs)
        if any(write_count(values) != count for values, count in lent):
            raise AccelError(_READ_ONLY)
        if isinstance(result, np.ndarray):
            result.flags.writeable = False
        return private.tree_map_only(torch.Tensor, protect, result)


class PackedValues(_ReadOnly):
    """It has the weight's shape and type, and no memory. `stored` is the module's parameter."""

    stored: torch.Tensor
    format: str
    is_transposed: bool

    @classmethod
    def of(cls, stored: torch.Tensor, format: str, dtype: torch.dtype, is_transposed: bool) -> PackedValues:
        """It counts as an `nn.Parameter`."""
        self = cls._detached(stored, format, dtype, is_transposed)
        mark_as_parameter(self)
        return self

    @classmethod
    def _detached(cls, stored: torch.Tensor, format: str, dtype: torch.dtype, is_transposed: bool) -> PackedValues:
        *outer, last = stored.shape
        if stored.is_floating_point():
            is_transposed = False
        else:
            last = last // FORMATS[format].bytes * FORMATS[format].values
        self = stored.new_empty((), dtype=dtype).expand((last, *outer) if is_transposed else (*outer, last))
        self = self.as_subclass(cls)
        self.stored, self.format, self.is_transposed = stored, format, is_transposed
        return self

    def _unpack(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.to(self.dtype) if rows.is_floating_point() else unpacked(rows, None, self.format, False, self.dtype)

    def _chunks(self) -> tuple[torch.Tensor, ...]:
        return self.stored.split(max(1, _CHUNK_VALUES // math.prod(self.shape[1:])))

    def plain(self) -> torch.Tensor:
        values = torch.cat([self._unpack(chunk) for chunk in self._chunks()])
        return values.T if self.is_transposed else values

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name(function)
        if args and isinstance(self := args[0], cls):
            if name in ("data", "detach"):
                return cls._detached(self.stored, self.format, self.dtype, self.is_transposed)
            if name == "data_ptr":
                return self.stored.data_ptr()
            if name == "requires_grad_" or (name == "__set__" and _attribute(function) == "requires_grad"):
                if args[1] if len(args) > 1 else kwargs.get("requires_grad", True):
                    raise AccelError(_READ_ONLY)
                return self
            if name == "__set__" and _attribute(function) == "data" and isinstance(self, torch.nn.Parameter):
                # As `resize_token_embeddings` does. The weight becomes dense, in each module that shares it.
                self.stored.data = args[1].plain() if isinstance(args[1], _ReadOnly) else args[1]
                self.is_transposed = False
                shaped = self.stored.new_empty((), dtype=self.dtype).expand(self.stored.shape)
                return torch.Tensor.__torch_function__(function, (), (self, shaped))
        if len(args) > 1 and isinstance(weight := args[1], cls) and not weight.is_transposed:
            if function is F.linear and len(args) == 3:
                output = torch.cat([F.linear(args[0], weight._unpack(chunk)) for chunk in weight._chunks()], -1)
                return output if args[2] is None else output + args[2]
            if function is F.embedding and kwargs.get("max_norm") is None:
                return weight._unpack(F.embedding(args[0], weight.stored))
        return super().__torch_function__(function, types, args, kwargs)


def _name(function: Callable[..., Any]) -> str:
    """A method's name, or that of the attribute that is read."""
    return _attribute(function) if function.__name__ == "__get__" else function.__name__


def _attribute(accessor: Any) -> str:
    """torch has attributes in C and in Python."""
    return getattr(accessor.__self__, "__name__", None) or accessor.__self__.fget.__name__
