"""On a device without float64, float64 ops run in float32. The host keeps its float64."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from accelshim._torch_private import devices as private
from accelshim.adapters.base import Subject
from accelshim.adapters.components import components
from accelshim.adapters.repairs.calls import Call, Repair
from accelshim.adapters.repairs.eager_mode import Args, Kwargs, Proceed, convert, map_tensors, place_of
from accelshim.devices import Device, get_device
from accelshim.devices.record import NARROWER_FLOATS as _NARROWER

# The float64 buffers that a move had to narrow, by module and name, until the module is back where they fit.
_originals: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, torch.Tensor]] = weakref.WeakKeyDictionary()


def _skip(subject: Subject, device: Device) -> str | None:
    return f"{device.name} has it" if device.float64 else None


def _begin(call: Call) -> None:
    call.mode.dtypes |= {*_NARROWER, float, complex}
    call.mode.functions |= {"double", "cdouble", "type", "float_power"}
    call.mode.rules.append(_narrow)
    if call.move is not None:
        for module in (part for component in components(call.target).values() for part in component.modules()):
            _keep_buffers(call, module)


def _narrow(proceed: Proceed, op: Any, args: Args, kwargs: Kwargs) -> Any:
    if place_of(args, kwargs) is None:
        return proceed(op, args, kwargs)
    if op is private.TO_COPY and (kwargs.get("device") or args[0].device).type == "cpu":
        return convert(proceed, args[0], device=kwargs["device"]).to(kwargs.get("dtype") or args[0].dtype)
    if op is torch.ops.aten.copy_.default and args[0].is_cpu:
        return args[0].copy_(convert(proceed, args[1], device=args[0].device))

    def narrowed(tensor: torch.Tensor) -> torch.Tensor:
        return convert(proceed, tensor, dtype=_NARROWER[tensor.dtype]) if tensor.dtype in _NARROWER else tensor

    if op is private.TO_COPY and args[0].is_cpu and kwargs.get("dtype") not in (None, *_NARROWER):
        args = (args[0].to(kwargs["dtype"]),)  # straight to the dtype asked for: an integer may not fit float32
    args, kwargs = map_tensors(narrowed, (args, kwargs))
    args = tuple(_NARROWER.get(item, item) if isinstance(item, torch.dtype) else item for item in args)
    if kwargs.get("dtype") in _NARROWER:
        kwargs = {**kwargs, "dtype": _NARROWER[kwargs["dtype"]]}
    return proceed(op, args, kwargs)


def _keep_buffers(call: Call, module: torch.nn.Module) -> None:
    """Keep the float64 buffers, to restore their precision when the module moves back."""
    if call.move is not None and call.move.dtype is not None:  # the caller has chosen a precision
        _originals.pop(module, None)
        return
    if wide := {name: buffer for name, buffer in module.named_buffers(recurse=False) if buffer.dtype in _NARROWER}:
        _originals.setdefault(module, {}).update({name: buffer.cpu() for name, buffer in wide.items()})
    if module in _originals:
        call.exits.callback(functools.partial(_restore_buffers, module))


def _restore_buffers(module: torch.nn.Module) -> None:
    for name, original in list(_originals.get(module, {}).items()):
        buffer = getattr(module, name, None)
        if buffer is not None and not get_device(buffer.device).float64:
            continue
        del _originals[module][name]
        narrowed = original.to(_NARROWER[original.dtype])
        if buffer is not None and buffer.dtype is narrowed.dtype and torch.equal(buffer.cpu(), narrowed):
            setattr(module, name, original.to(buffer.device))


FLOAT64 = Repair("float64", _skip, _begin, on_moves=True).adapter()
