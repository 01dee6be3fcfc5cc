"""bitsandbytes' `Linear4bit` in NF4."""

from __future__ import annotations

import sys
import types
from typing import Any

import torch
import torch.nn.functional as F

from accelshim.adapters.weights.layers import is_library_code, without_subclass
from accelshim.compiler import fused_ops
from accelshim.compiler.capture.stand_ins import StandIn

_NESTED_SPAN = 256  # the scales that share a scale of their own
_KERNELS = "_gemm_4bit_default_impl _dequantize_4bit_compute"


def find(function: types.FunctionType, layer: Any) -> StandIn | None:
    is_known = is_library_code(function, "bitsandbytes", "Linear4bit.forward") and parts(layer)
    if not is_known:
        return None
    replaces = (type(layer), "forward set_compute_type"), (type(layer.weight), "__torch_function__")
    kernels = sys.modules.get("bitsandbytes.backends.default.ops")  # which its operators run
    return StandIn(_forward, parts, (*replaces, (kernels, _KERNELS)) if kernels else replaces)


def parts(layer: Any) -> tuple[Any, ...]:
    """The data by rows, its scales, and if those are quantized too, their levels, scales and offset.

    Nothing for FP4; for a weight that bitsandbytes has repacked for its own kernel; or on a GPU, where that is faster.
    """
    state = getattr(layer.weight, "quant_state", None)
    if state is None or state.quant_type != "nf4" or getattr(state, "packing_format_for_cpu", False):
        return ()
    rows, length = state.shape
    data = without_subclass(layer.weight)
    if data.is_cuda or length % 2 or rows * length % state.blocksize:
        return ()
    if state.nested and state.state2.blocksize != _NESTED_SPAN:
        return ()
    nested = (state.state2.code, state.state2.absmax, state.offset) if state.nested else None
    return data.view(-1).view(torch.uint8).view(rows, length // 2), state.absmax, nested


def _forward(layer: Any, described: tuple[Any, ...], x: torch.Tensor) -> torch.Tensor:
    data, scales, nested = described
    if nested is not None:
        levels, outer, offset = nested
        scales = levels[scales.int()] * outer[:, None].expand(-1, _NESTED_SPAN).flatten()[: len(scales)] + offset
    follows_input = not layer.compute_type_is_set and x.dtype in (torch.float32, torch.bfloat16)
    dtype = x.dtype if follows_input or layer.compute_dtype is None else layer.compute_dtype
    weight = fused_ops.unpack(data, scales.float(), "nf4", False, dtype)
    return F.linear(x.to(dtype), weight, None if layer.bias is None else layer.bias.to(dtype)).to(x.dtype)
