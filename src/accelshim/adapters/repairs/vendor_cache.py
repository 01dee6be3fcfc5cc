"""Give a device's runtime a lasting folder for its binaries before it builds the first, in eager mode too."""

from __future__ import annotations

from accelshim.adapters.base import Subject
from accelshim.adapters.repairs.calls import Call, Repair
from accelshim.compiler.targets.vendors.cache_folder import point_runtime_at_cache
from accelshim.devices import Device


def _skip(subject: Subject, device: Device) -> str | None:
    return None if device.cache_variable else f"{device.name} has none to set"


def _begin(call: Call) -> None:
    point_runtime_at_cache(call.device, call.subject.options)


VENDOR_CACHE = Repair("vendor_cache", _skip, _begin, on_moves=True).adapter()
