"""compressed-tensors, which makes a checkpoint's weights dense at the model's first call.

It then prepares each layer for offloading, even if nothing is offloaded: the layer's tables of weights become caches
that move a tensor when it is read, and a wrapper around `forward` moves the inputs. Dynamo can trace neither.

The stand-ins read the library's state inside the trace, so the usual guards notice any change to it.
"""

from __future__ import annotations

import dataclasses
import types
from typing import Any

import torch

from accelshim._torch_private.modules import own_weights
from accelshim.adapters.weights.layers import is_library_code
from accelshim.base.errors import CompileError
from accelshim.compiler.capture.stand_ins import StandIn

_OFFLOADED = "compressed-tensors fetches its weights from disk or from another device at each call"


def find(function: types.FunctionType, owner: Any) -> StandIn | None:
    for name, method in _STAND_INS.items():
        if is_library_code(function, "compressed_tensors", name):
            if method is _read and _is_offloaded(owner):
                raise CompileError(_OFFLOADED)  # from here, since an error inside a trace loses its text
            return StandIn(method)
    return None


def _is_offloaded(cache: Any) -> bool:
    """A weight that is on disk is held as a meta tensor."""
    kind = torch.device(cache.onload_device).type
    return any(tensor is not None and tensor.device.type != kind for tensor in cache.offloaded_values.values())


def _read(cache: Any, key: str) -> torch.Tensor | None:
    """The library also remembers the copies that it has made. A weight that stays where it is has none."""
    tensor = cache.offloaded_values[key]
    return tensor if tensor is None or cache.onloading_disabled else cache.onload(tensor)


def _onload(cache: Any, tensor: torch.Tensor) -> torch.Tensor:
    """Reading both devices here puts guards on them."""
    if tensor.to(cache.onload_device).device != tensor.device:
        raise NotImplementedError(_OFFLOADED)
    return tensor


def _offloaded_forward(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    cache: Any = own_weights(layer)
    if not cache.onloading_disabled:
        args, kwargs = _sent((args, kwargs), cache.onload_device)
    return layer._original_forward_func(layer, *args, **kwargs)


def _sent(value: Any, device: torch.device | str) -> Any:
    """As the library's `send_tensors`, which also makes each container anew."""
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if isinstance(value, list | tuple):
        parts = [_sent(part, device) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, dict):
        return {key: _sent(part, device) for key, part in value.items()}
    if dataclasses.is_dataclass(value):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        kind: Any = type(value)
        return kind(**_sent(fields, device))
    return value


def _quantized_forward(layer: Any, input: torch.Tensor) -> torch.Tensor:
    """The library assigns to `weight.data` around the layer's own `forward`, which a program cannot do.

    The rounding is still the library's own code, traced.
    """
    from compressed_tensors.quantization import QuantizationStatus
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    scheme, status = getattr(layer, "quantization_scheme", None), getattr(layer, "quantization_status", None)
    if scheme is None or status is None or not getattr(layer, "quantization_enabled", True):
        return type(layer).forward(layer, input)
    if scheme.input_activations is not None:
        input = forward_quantize(layer, input, "input", scheme.input_activations)
    if scheme.weights is not None and status < QuantizationStatus.COMPRESSED:  # the weight is yet to be rounded
        layer.__dict__["weight"] = forward_quantize(layer, layer.weight, "weight", scheme.weights)
        output = type(layer).forward(layer, input)
        del layer.__dict__["weight"]
    else:
        output = type(layer).forward(layer, input)
    if scheme.output_activations is not None:
        output = forward_quantize(layer, output, "output", scheme.output_activations)
    return output


_STAND_INS: dict[str, Any] = {
    "OffloadCache.__getitem__": _read,
    "CPUCache.onload": _onload,
    "DeviceCache.onload": _onload,
    "offload_module.<locals>.forward": _offloaded_forward,
    "set_forward_quantized.<locals>.quantized_forward": _quantized_forward,
}
