"""With `text_encoders="host"`, a pipeline's text encoders stay on the CPU and only their results go to the device."""

from __future__ import annotations

import functools
from typing import Any

import torch

from accelshim.adapters.base import Adapter, Subject, Undo
from accelshim.adapters.components import components, execution_device, offload_device
from accelshim.adapters.pipeline_calls import is_modular
from accelshim.adapters.repairs.calls import Call, Repair
from accelshim.adapters.repairs.eager_mode import CPU, map_tensors
from accelshim.devices import Device


def _encoders(obj: Any) -> list[torch.nn.Module]:
    return [module for name, module in components(obj).items() if "text_encoder" in name]


def _check(subject: Subject) -> str | None:
    if subject.options.text_encoders != "host":
        return "they run with the rest; pass text_encoders='host' to keep them on the CPU"
    if is_modular(subject.obj):
        return "a modular pipeline takes its device from its first component, so they must run with the rest"
    return None if _encoders(subject.obj) else "there is no text encoder"


def _skip(subject: Subject, device: Device) -> str | None:
    return "the whole pipeline is on the host" if device.name == "cpu" else None


def _begin(call: Call) -> None:
    encoders = _encoders(call.target)
    for cls in {type(encoder) for encoder in encoders}:
        call.intercept(cls, "to", functools.partial(_stay, encoders))
        for name in ("__call__", "generate"):
            call.intercept(
                cls, name, functools.partial(_encode_on_host, encoders, call.place), optional=name != "__call__"
            )


def _stay(encoders: list[Any], original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if module not in encoders or offload_device(module) is not None:
        return original(module, *args, **kwargs)
    dtypes = [item for item in (*args, *kwargs.values()) if isinstance(item, torch.dtype)]
    return original(module, CPU, *dtypes)


def _encode_on_host(encoders: list[Any], place: Any, original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if module not in encoders or offload_device(module) is not None:
        return original(module, *args, **kwargs)
    if module.device.type != "cpu":  # it was replaced, or moved by itself
        module.to(CPU)
    args, kwargs = map_tensors(lambda tensor: tensor.to(CPU), (args, kwargs))
    encoders.remove(module)  # `generate` calls the module again, and those results must stay on the host
    try:
        return map_tensors(lambda tensor: tensor.to(place), original(module, *args, **kwargs))
    finally:
        encoders.append(module)


_REPAIR = Repair("host_text_encoders", _skip, _begin, on_moves=True).adapter()


def _apply(subject: Subject) -> Undo:
    undo_repair = _REPAIR.apply(subject)

    def undo() -> None:
        undo_repair()
        # Stock cannot run a pipeline that is split, so the encoders join the rest.
        if (obj := subject.obj) is not None and (place := execution_device(obj)).type != "cpu":
            _send(obj, place)

    try:
        _send(subject.obj, CPU)
    except BaseException:
        undo()
        raise
    return undo


def _send(obj: Any, place: torch.device) -> None:
    for encoder in _encoders(obj):
        if offload_device(encoder) is None:
            encoder.to(place)


HOST_TEXT_ENCODERS = Adapter(_REPAIR.name, _check, _apply)
