"""Add a device with one record, and prove it on the emulator: Flux gives the CPU's picture, compiled."""

import torch

from accelshim import Device, accel_report, enable_accel, register_device
from accelshim.testing import emulate
from accelshim.testing.pipelines import tiny_inputs, tiny_pipeline

# Say what the chip can do. What is left out (here float64, complex numbers, an RNG) is worked around.
register_device(Device("mychip", int64=True, static_shapes=False))
chip = emulate("mychip")  # with the real chip, import its torch plug-in instead

pipe, inputs = tiny_pipeline("flux"), tiny_inputs("flux")
torch.manual_seed(0)
on_cpu = pipe(**inputs).images

enable_accel(pipe, device="mychip", strict=True)
torch.manual_seed(0)
on_chip = pipe(**inputs).images

print(accel_report(pipe))
print(f"Emulated mychip: {len(chip.syncs)} syncs, at most {abs(on_chip - on_cpu).max():.1e} from the CPU's picture")
assert abs(on_chip - on_cpu).max() < 1e-4
