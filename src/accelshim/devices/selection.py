"""From what a user writes for a device to its record, its `torch.device` and its compiler targets."""

from __future__ import annotations

import torch

from accelshim.base.errors import OptionError, UnavailableError, unknown_choice
from accelshim.devices.probes import device_problem
from accelshim.devices.record import Device
from accelshim.devices.registry import record_for, records

DeviceLike = str | torch.device | Device | None


def get_device(device: DeviceLike = None) -> Device:
    """The record of a device, present or not. None and "auto" give the usable device of highest priority.

    A device type that nobody registered gets every restriction.
    """
    if isinstance(device, Device):
        return device
    if isinstance(device, torch.device):
        return record_for(device.type)
    if device is None or device == "auto":
        return next(record for record in _candidates() if device_problem(record) is None)
    if not isinstance(device, str):
        raise OptionError(f"device={device!r} is not valid: pass a name such as 'cpu' or 'cuda:0', or 'auto'.")
    return record_for(device.partition(":")[0])


def resolve_device(device: DeviceLike) -> torch.device:
    """The `torch.device` for a `device=` argument. Raises unless it can be used here."""
    known = [record.name for record in _candidates()]
    if isinstance(device, str) and device != "auto" and device.partition(":")[0] not in known:
        raise unknown_choice("device", device, ["auto", *known])
    record = get_device(device)
    if reason := device_problem(record):
        usable = ", ".join(["auto", *(name for name in known if device_problem(record_for(name)) is None)])
        raise UnavailableError(f"The device {record.name!r} cannot be used: {reason}. Valid choices here: {usable}.")
    try:
        place = torch.device(device if isinstance(device, (str, torch.device)) and device != "auto" else record.name)
    except RuntimeError as error:
        raise OptionError(f"device={device!r} is not valid: write {record.name!r} or '{record.name}:0'.") from error
    if place.index and place.index >= (count := torch.get_device_module(place.type).device_count()):
        raise unknown_choice("device", str(place), [f"{place.type}:{index}" for index in range(count)])
    return place


def target_names(device: DeviceLike) -> tuple[str, ...]:
    """The compiler targets to try for a device, best first. The last one always works."""
    return tuple(dict.fromkeys((get_device(device).default_target, "torch")))


def _candidates() -> list[Device]:
    """The known devices and an out-of-tree back end that torch has loaded, by priority."""
    found = records()
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        found.setdefault(accelerator.type, record_for(accelerator.type))
    return sorted(found.values(), key=lambda record: -record.priority)
