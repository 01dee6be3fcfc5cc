"""Keep a scheduler's timesteps and tables on the host, so that no step waits for the device.

While a scheduler's method runs, numbers and vectors that it would send to the device stay where they are. They are
copied later, as a denoiser's timestep or for an operator that has another operand on the device.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch

from accelshim._torch_private import devices as private
from accelshim._torch_private.aten import schema
from accelshim.adapters.base import Subject
from accelshim.adapters.components import Kind, components, find_kind, module_device, schedulers
from accelshim.adapters.repairs.calls import Call, Repair
from accelshim.adapters.repairs.eager_mode import (
    CPU,
    Args,
    EagerRepairs,
    Kwargs,
    Proceed,
    convert,
    map_tensors,
    place_of,
    tensors_of,
)
from accelshim.devices import Device
from accelshim.devices.limits import TAKE_HOST_INDICES, is_random, op_name

_SCHEDULER_METHODS = (
    *("set_timesteps", "set_sigmas", "scale_model_input", "precondition_inputs", "add_noise", "scale_noise"),
    *("step", "step_pred", "step_correct", "undo_step", "get_velocity"),
)


def _skip(subject: Subject, device: Device) -> str | None:
    if not device.host_timesteps:
        return f"{device.name} does not need them"
    return None if schedulers(subject.obj) else "there is no scheduler"


def _begin(call: Call) -> None:
    call.mode.mixed = True
    call.mode.rules.append(functools.partial(_place_operands, call.mode))
    for cls in {type(scheduler) for scheduler in schedulers(call.target)}:
        for name in _SCHEDULER_METHODS:
            call.intercept(cls, name, functools.partial(_in_scheduler, call.mode), optional=name != "set_timesteps")
    for cls in {type(part) for part in components(call.target).values() if find_kind(part) is Kind.DIFFUSERS_MODEL}:
        call.intercept(cls, "__call__", functools.partial(_send_timestep, call.device))


def _in_scheduler(mode: EagerRepairs, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    before, mode.uploads = mode.uploads, True
    try:
        return original(*args, **kwargs)
    finally:
        mode.uploads = before


def _send_timestep(device: Device, original: Any, model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    def sent(name: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not value.is_cpu or not _is_time(name, value):
            return value
        place = module_device(model)
        return value if place.type == "cpu" else value.to(device.narrowed(value.dtype)).to(place)

    names = _positional_names(type(model).forward)
    args = (*(sent(name, value) for name, value in zip(names, args, strict=False)), *args[len(names) :])
    return original(model, *args, **{name: sent(name, value) for name, value in kwargs.items()})


def _is_time(name: str, value: torch.Tensor) -> bool:
    """Models also call it `t`, `sigma` or `r`. Sizes and lengths, which they want on the host, are integers."""
    return "timestep" in name or name == "t" or (value.is_floating_point() and value.dim() <= 1)


@functools.lru_cache(maxsize=64)
def _positional_names(forward: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]


def _place_operands(mode: EagerRepairs, proceed: Proceed, op: Any, args: Args, kwargs: Kwargs) -> Any:
    if (place := place_of(args, kwargs)) is None:
        return proceed(op, args, kwargs)
    operands = tensors_of(args, kwargs)
    if all(tensor.is_cpu for tensor in operands):
        if not (mode.uploads and mode.names_device) or (op is private.TO_COPY and args[0].dim() > 1) or is_random(op):
            return proceed(op, args, kwargs)
        made = proceed(op, args, {**kwargs, "device": CPU})
        return map_tensors(lambda tensor: tensor if tensor.dim() <= 1 else convert(proceed, tensor, device=place), made)
    if op_name(op) in ("copy", "_has_compatible_shallow_copy_type") or op.namespace != "aten":
        return proceed(op, args, kwargs)

    # An in-place op runs on the device of the tensor that it writes.
    if schema(op).is_mutable and isinstance(args[0], torch.Tensor) and args[0].is_cpu and "out" not in kwargs:
        place = CPU
    indices = args[1] if op_name(op) in TAKE_HOST_INDICES and not args[0].is_cpu else ()

    def placed(tensor: torch.Tensor) -> torch.Tensor:
        stays = tensor.is_cpu == (place is CPU) or any(tensor is index for index in indices)
        return tensor if stays else convert(proceed, tensor, device=place)

    return proceed(op, *map_tensors(placed, (args, kwargs)))


HOST_TIMESTEPS = Repair("host_timesteps", _skip, _begin).adapter()
