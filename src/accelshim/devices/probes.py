"""Whether a device or a vendor library works here. A probe runs once and keeps the reason why it failed."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable

import torch

from accelshim.devices.record import Device
from accelshim.devices.registry import record_for

NOT_ON_HARDWARE = "tested against the documented contract, not on hardware"

_verdicts: dict[object, str | None] = {}


def probe(key: object, test: Callable[[], str | None]) -> str | None:
    """What `test` said the first time: None if all is well, or a reason. An exception is a reason too."""
    if key not in _verdicts:
        try:
            _verdicts[key] = test()
        except Exception as error:  # vendor libraries raise OSError and their own classes as well as ImportError
            _verdicts[key] = f"{type(error).__name__}: {error}"
    return _verdicts[key]


def forget() -> None:
    """Drop every verdict, after a device or a library was added to the process."""
    _verdicts.clear()


def device_problem(device: Device) -> str | None:
    """Why `device` cannot be used here; None if it can."""
    return probe(device, lambda: _try_device(device))


def _try_device(device: Device) -> str | None:
    if not hasattr(torch, device.name) and device.package:
        try:
            importlib.import_module(device.package)
        except ImportError as error:
            return f"{device.package} cannot be imported ({error}); install it"
    module = getattr(torch, device.name, None)
    if not hasattr(module, "is_available"):
        return f"torch has no {device.name} back end"
    if not module.is_available():  # type: ignore[union-attr]
        return f"torch.{device.name}.is_available() is false"
    if device.probe_with_op:  # `is_available` can be true while the runtime cannot start
        torch.ones(1, dtype=torch.float32, device=device.name).add(1).cpu()
    return None


# name: (the device it serves, what to install, the names that we call)
LIBRARIES: dict[str, tuple[str, str, tuple[str, ...]]] = {
    "torch_neuronx": (
        "neuron",
        "a torch-neuronx release with the native `neuron` device",
        ("torch_neuronx.neuron_dynamo_backend:set_model_name",),
    ),
    "torch_npu": ("npu", "torch-npu", ("torch_npu:npu_fusion_attention",)),
    "mindiesd": ("npu", "MindIE-SD (mindiesd)", ("mindiesd:attention_forward",)),
    "mindiesd.compilation": (
        "npu",
        "a MindIE-SD (mindiesd) release with its compiler",
        ("mindiesd.compilation:MindieSDBackend", "mindiesd.compilation:CompilationConfig.fusion_patterns"),
    ),
}


def library_problem(name: str) -> str | None:
    """Why one of `LIBRARIES` cannot be used, and what to install; None if it can.

    Finding the package proves nothing: it must have the names that we call, and its device must work.
    """
    device_type, install, names = LIBRARIES[name]

    def test() -> str | None:
        for dotted in names:
            pkgutil.resolve_name(dotted)
        return device_problem(record_for(device_type))

    reason = probe(name, test)
    return reason and f"{reason}. It needs {install} and a working {device_type} device"
