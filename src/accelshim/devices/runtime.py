"""The housekeeping calls of `torch.cuda`, for any device. What a back end lacks is skipped, never an error."""

from __future__ import annotations

import dataclasses
from typing import Any

import psutil
import torch

from accelshim.devices.probes import device_problem
from accelshim.devices.selection import DeviceLike, get_device, resolve_device


@dataclasses.dataclass(frozen=True)
class Memory:
    """Bytes; None where the back end keeps no such figure. For the CPU, `allocated` is this process's."""

    allocated: int | None
    peak: int | None
    free: int | None
    total: int | None


def device_count(device: DeviceLike = None) -> int:
    """How many devices of this kind can be used; 0 if it is absent."""
    record = get_device(device)
    return 0 if device_problem(record) else _call(record, "device_count", default=1)


def synchronize(device: DeviceLike = None) -> None:
    """Wait until the device has finished its queued work, builds included."""
    _call(device, "synchronize", indexed=True)


def empty_cache(device: DeviceLike = None) -> None:
    """Give back the memory that the device's allocator holds unused."""
    _call(device, "empty_cache")


def manual_seed(seed: int, device: DeviceLike = None) -> None:
    """Seed the device, and the CPU too, since that is where noise may be drawn."""
    _call(device, "manual_seed", seed)
    torch.default_generator.manual_seed(seed)


def reset_peak_memory(device: DeviceLike = None) -> None:
    _call(device, "reset_peak_memory_stats", indexed=True)


def memory(device: DeviceLike = None) -> Memory:
    if resolve_device(device).type == "cpu":
        host = psutil.virtual_memory()
        return Memory(psutil.Process().memory_info().rss, None, host.available, host.total)
    free, total = _call(device, "mem_get_info", indexed=True, default=(None, None))
    allocated = _call(device, "memory_allocated", indexed=True, default=_call(device, "current_allocated_memory"))
    return Memory(allocated, _call(device, "max_memory_allocated", indexed=True), free, total)


def _call(device: DeviceLike, name: str, *args: Any, indexed: bool = False, default: Any = None) -> Any:
    place = resolve_device(device)
    module = torch.get_device_module(place.type)
    if not hasattr(module, name):
        return default
    # A back end with one device may take no index at all.
    if indexed and place.index is not None and module.device_count() > 1:
        args = (place.index, *args)
    return getattr(module, name)(*args)
