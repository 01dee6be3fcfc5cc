"""What each device can do, which are here, and the few calls that differ among them."""

from accelshim.devices.attention import register_attention
from accelshim.devices.record import Device
from accelshim.devices.registry import register_device
from accelshim.devices.rng import randn_tensor
from accelshim.devices.runtime import device_count, empty_cache, manual_seed, memory, reset_peak_memory, synchronize
from accelshim.devices.selection import get_device

__all__ = [
    "Device",
    "device_count",
    "empty_cache",
    "get_device",
    "manual_seed",
    "memory",
    "randn_tensor",
    "register_attention",
    "register_device",
    "reset_peak_memory",
    "synchronize",
]
