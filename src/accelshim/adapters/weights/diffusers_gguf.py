"""diffusers' `GGUFLinear`, whose weight is a `GGUFParameter` of bytes."""

from __future__ import annotations

import types
from typing import Any

import torch
import torch.nn.functional as F

from accelshim.adapters.weights.layers import is_library_code, without_subclass
from accelshim.compiler import fused_ops
from accelshim.compiler.capture.stand_ins import StandIn
from accelshim.compiler.program.formats import FORMATS


def find(function: types.FunctionType, layer: Any) -> StandIn | None:
    is_known = is_library_code(function, "diffusers", "GGUFLinear.forward") and parts(layer)
    if not is_known:
        return None
    replaces = (type(layer), "forward forward_native"), (type(layer.weight), "as_tensor __torch_function__")
    return StandIn(_forward, parts, replaces)


def parts(layer: Any) -> tuple[Any, ...]:
    """The format and the data; nothing if diffusers would do anything but unpack them by its own code."""
    weight, native = layer.weight, getattr(layer.forward_native, "__func__", None)
    name = getattr(getattr(weight, "quant_type", None), "name", "").lower()
    if not is_library_code(native, "diffusers", "GGUFLinear.forward_native") or (
        name not in FORMATS and name != "bf16"
    ):
        return ()
    data, scope = without_subclass(weight), layer.forward_native.__globals__
    if data.is_cuda and scope.get("ops") is not None:  # the user has asked for its CUDA kernels
        return ()
    return name, data.view(torch.bfloat16 if name == "bf16" else torch.uint8)


def _forward(layer: Any, described: tuple[Any, ...], inputs: torch.Tensor) -> torch.Tensor:
    (name, data), dtype = described, layer.compute_dtype
    if name == "bf16":
        weight = data.to(dtype)
    else:
        # diffusers unpacks in float16, but for the formats with a table. Only a float32 result can show that.
        in_half = dtype == torch.float32 and not name.startswith("iq")
        weight = fused_ops.unpack(data, None, name, in_half, dtype)
    return F.linear(inputs, weight, None if layer.bias is None else layer.bias.to(dtype))
