"""A strict torch device on CPU memory, written in Python."""

from __future__ import annotations

import contextlib
import dataclasses
import types
from typing import Any

import torch

from accelshim._torch_private import devices as private
from accelshim.base.errors import OptionError, UnavailableError
from accelshim.devices import Device, get_device, probes, register_device
from accelshim.testing.emulated import kernels, memory
from accelshim.testing.emulated.emulation import Emulation

_emulations: dict[str, Emulation] = {}
_libraries: list[torch.library.Library] = []


def emulate(name: str) -> Emulation:
    """Make `torch.device(name)` a device that computes on the CPU and refuses what its record forbids.

    torch has room for one such device, and it stays until the process ends; asking again for the same one returns it.
    A type that is built into torch, such as "mps", cannot be taken over, and is emulated as "emulated_mps".
    """
    if not isinstance(name, str) or name == "cpu":
        raise OptionError(f"Cannot emulate {name!r}: pass a device type other than the CPU, such as 'neuron'.")
    if name in _emulations:
        return _emulations[name]
    record = get_device(Device(name).name)
    if (taken := private.spare_backend_name()) != "privateuseone":
        raise UnavailableError(
            f"Cannot emulate {name!r}: torch has room for one added device, and {taken!r} has it. Use a new process."
        )
    if _is_torch_device_type(name):
        record = register_device(dataclasses.replace(record, name=f"emulated_{name}", default_target="torch"))
    elif hasattr(torch, name) or hasattr(torch.Tensor, name) or hasattr(torch.nn.Module, name):
        raise OptionError(f"Cannot emulate {name!r}: torch uses that name for something else. Choose another.")

    module = types.ModuleType(f"torch.{record.name}")
    module.is_available = lambda: True  # type: ignore[attr-defined]
    private.set_up_python_backend(record.name, backend_module=module)
    emulation = _emulations[name] = Emulation(torch.device(record.name, 0))
    vars(module).update(_runtime(emulation))
    _libraries.extend(kernels.register(emulation))
    memory.cover_raw_storage(emulation.device)
    probes.forget()
    return emulation


def _is_torch_device_type(name: str) -> bool:
    try:
        torch.device(name)
    except RuntimeError:
        return False
    return True


def _runtime(emulation: Emulation) -> dict[str, Any]:
    """The contents of `torch.<device>`."""

    def nothing(*args: Any) -> None: ...

    def seed(value: int) -> None:
        emulation.generator.manual_seed(value ^ 1)

    return {
        "is_initialized": lambda: True,
        "_is_in_bad_fork": lambda: False,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": nothing,
        "device": lambda index: contextlib.nullcontext(),
        "get_device_name": lambda index=None: f"emulated {emulation.device.type}",
        "synchronize": lambda index=None: emulation.sync("wait", "synchronize"),
        "empty_cache": nothing,
        "manual_seed": seed,
        "manual_seed_all": seed,
        "get_rng_state": lambda index=None: emulation.generator.get_state(),
        "set_rng_state": lambda state, index=None: emulation.generator.set_state(state),
        "get_amp_supported_dtype": list,  # none, so autocast turns itself off with a warning
        "is_bf16_supported": lambda: True,
    }
