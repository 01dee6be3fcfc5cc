"""Repairs for what a device lacks. A new one is a file here and an entry in the list below."""

from accelshim.adapters.base import Adapter
from accelshim.adapters.repairs.attention import ATTENTION
from accelshim.adapters.repairs.auto_compile import NO_AUTO_COMPILE
from accelshim.adapters.repairs.begin_index import BEGIN_INDEX
from accelshim.adapters.repairs.complex_numbers import COMPLEX
from accelshim.adapters.repairs.float64 import FLOAT64
from accelshim.adapters.repairs.host_rng import HOST_RNG
from accelshim.adapters.repairs.host_timesteps import HOST_TIMESTEPS
from accelshim.adapters.repairs.int64 import INT64
from accelshim.adapters.repairs.text_encoders import HOST_TEXT_ENCODERS
from accelshim.adapters.repairs.vendor_cache import VENDOR_CACHE

# An operator meets their rules in this order: first where it runs, then in which dtype.
DEVICE_ADAPTERS: list[Adapter] = [
    VENDOR_CACHE,
    BEGIN_INDEX,
    HOST_TIMESTEPS,
    HOST_RNG,
    FLOAT64,
    COMPLEX,
    INT64,
    ATTENTION,
    HOST_TEXT_ENCODERS,
    NO_AUTO_COMPILE,
]
