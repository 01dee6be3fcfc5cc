"""Ways to test a pipeline on a device without the hardware."""

from accelshim.testing.emulated import emulate
from accelshim.testing.emulated.emulation import Emulation, Event, Refused

__all__ = ["Emulation", "Event", "Refused", "emulate"]
