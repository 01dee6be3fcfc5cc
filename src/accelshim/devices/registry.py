"""Device records by name: the built-in ones, those of installed packages, and those a program registers."""

from __future__ import annotations

import functools
import importlib.metadata
import warnings

from accelshim.base.errors import AccelWarning, OptionError
from accelshim.devices.builtin import BUILT_IN
from accelshim.devices.record import Device

ENTRY_POINT_GROUP = "accelshim.devices"

_registered: dict[str, Device] = {}
_plugins: dict[str, Device] = {}
_unknown = functools.cache(Device)


def register_device(device: Device, *, replace: bool = False) -> Device:
    """Add a device record, and return it. Changing a record that exists takes `replace=True`."""
    if not isinstance(device, Device):
        raise OptionError(f"register_device takes a Device, such as Device('mychip', int64=True), not {device!r}.")
    if not replace and records().get(device.name, device) != device:
        raise OptionError(f"A device named {device.name!r} is already registered. Pass replace=True to change it.")
    _registered[device.name] = device
    return device


def records() -> dict[str, Device]:
    """Every known device, in the order in which `device="auto"` tries them."""
    known = {**_installed(), **_registered}
    return dict(sorted(known.items(), key=lambda item: (-item[1].priority, item[0])))


def record_for(device_type: str) -> Device:
    """The record of a torch device type; for one that nobody registered, every restriction."""
    return _registered.get(device_type) or _installed().get(device_type) or _unknown(device_type)


def _installed() -> dict[str, Device]:
    if not _plugins:
        # The built-ins go in first, so that a plug-in that asks for a record while it loads does not recurse.
        _plugins.update({device.name: device for device in BUILT_IN})
        for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
            try:
                device = _load(entry)
            except Exception as error:  # one broken package must not take the other devices with it
                warnings.warn(f"The device plug-in {entry.value!r} was skipped: {error}", AccelWarning, stacklevel=2)
            else:
                _plugins[device.name] = device
    return _plugins


def _load(entry: importlib.metadata.EntryPoint) -> Device:
    found = entry.load()
    device = found() if callable(found) else found
    if not isinstance(device, Device):
        raise TypeError(f"it must be a Device or a function that returns one, and gave {device!r}")
    return device
