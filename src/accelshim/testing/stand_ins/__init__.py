"""Stand-ins for the vendors' libraries, on the emulated device.

Each has the names that accelshim calls, fails where the vendor's documentation says that the real one does, has its
documented traps, and computes real results. They show that a contract is kept; they say nothing about the hardware.
"""

from __future__ import annotations

import importlib.util

from accelshim.base.errors import UnavailableError, unknown_choice
from accelshim.devices import probes
from accelshim.testing.emulated import emulate
from accelshim.testing.stand_ins import mindie, neuron, torch_npu
from accelshim.testing.stand_ins.log import Build, Log

__all__ = ["Build", "Log", "stand_in"]

PACKAGES = {"torch_neuronx": "neuron", "torch_npu": "npu", "mindiesd": "npu"}  # each one's device
_INSTALLERS = {"torch_neuronx": neuron.install, "torch_npu": torch_npu.install, "mindiesd": mindie.install}
_logs: dict[str, Log] = {}


def stand_in(package: str) -> Log:
    """Make `import package` give its stand-in, for the rest of the process, and emulate its device."""
    if package not in PACKAGES:
        raise unknown_choice("stand-in", package, PACKAGES)
    if package not in _logs:
        if importlib.util.find_spec(package) is not None:
            raise UnavailableError(f"The real {package} is installed; a stand-in would hide it.")
        emulate(PACKAGES[package])
        _INSTALLERS[package](_logs.setdefault(package, Log()))
        probes.forget()
    return _logs[package]
