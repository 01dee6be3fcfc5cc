"""torchao's `Int8Tensor` as the weight of one of torch's own layers, alone or with dynamic int8 activations."""

from __future__ import annotations

import types
from typing import Any

import torch
import torch.nn.functional as F

from accelshim._torch_private.modules import own_weights
from accelshim.adapters.weights.layers import is_library_code
from accelshim.compiler.capture.stand_ins import StandIn

_CALIBRATED = ("act_pre_scale", "act_quant_scale", "act_quant_zero_point")
_METHODS = "__torch_function__ __torch_dispatch__ _TORCH_FN_TABLE _ATEN_OP_TABLE dequantize from_hp"


def find(function: types.FunctionType, layer: Any) -> StandIn | None:
    if is_library_code(function, "torch", "Linear.forward") and parts(layer):
        return StandIn(_linear, parts, ((type(layer.weight), _METHODS), (F, "linear")))
    if is_library_code(function, "torch", "Embedding.forward") and parts(layer):
        return StandIn(_embedding, parts, ((type(layer.weight), _METHODS), (F, "embedding")))
    return None


def parts(layer: Any) -> tuple[Any, ...]:
    """The integers, scales and zeros, whether the input is quantized, and the dtype; nothing for its rarer forms."""
    weight: Any = own_weights(layer).get("weight")
    if type(weight).__name__ != "Int8Tensor" or not type(weight).__module__.startswith("torchao."):
        return ()
    held = vars(weight)
    data, dynamic = held["qdata"], held.get("act_quant_kwargs")
    if data.ndim != 2 or held["block_size"][-1] != data.shape[-1] or held["block_size"][0] not in (1, len(data)):
        return ()
    if any(held.get(name) is not None for name in _CALIBRATED) or getattr(layer, "max_norm", None) is not None:
        return ()
    if dynamic is not None:
        by_token = type(dynamic.granularity).__name__ == "PerRow" and getattr(dynamic.granularity, "dim", -1) == -1
        is_usual = by_token and dynamic.mapping_type.name == "SYMMETRIC" and not getattr(dynamic, "reduce_range", False)
        if not (is_usual and data.is_cpu):  # on a GPU its own integer kernel is faster than floats
            return ()
    return data, held["scale"], held.get("zero_point"), dynamic is not None, layer.weight.dtype


def _linear(layer: Any, described: tuple[Any, ...], input: torch.Tensor) -> torch.Tensor:
    data, scales, _, is_dynamic, _ = described
    if is_dynamic:
        step = (input.abs().amax(-1, keepdim=True) / 127.5).clamp(min=torch.finfo(torch.float32).eps).float()
        rounded = (input * (1.0 / step)).round().clamp(-128, 127).to(torch.int8)
        with torch.autocast("cpu", enabled=False):
            output = F.linear(rounded.float(), data.float()) * step * scales.flatten()
    else:
        output = F.linear(input, data.to(input.dtype))
        output = output * scales.flatten().to(output.dtype)
    return (output if layer.bias is None else output + layer.bias).to(input.dtype)


def _embedding(layer: Any, described: tuple[Any, ...], input: torch.Tensor) -> torch.Tensor:
    data, scales, zeros, _, dtype = described
    rows = F.embedding(input, data).to(dtype)
    if zeros is not None:
        rows = rows - F.embedding(input, zeros.expand(len(data), 1)).to(dtype)
    return (rows * F.embedding(input, scales.expand(len(data), 1))).to(dtype)
