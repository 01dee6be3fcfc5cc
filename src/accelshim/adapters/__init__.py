"""All that accelshim does to diffusers and transformers objects."""

from accelshim.adapters.attention import ATTENTION
from accelshim.adapters.auto_compile import NO_AUTO_COMPILE
from accelshim.adapters.base import Adapter
from accelshim.adapters.begin_index import BEGIN_INDEX
from accelshim.adapters.complex_numbers import COMPLEX
from accelshim.adapters.float64 import FLOAT64
from accelshim.adapters.host_rng import HOST_RNG
from accelshim.adapters.host_timesteps import HOST_TIMESTEPS
from accelshim.adapters.int64 import INT64
from accelshim.adapters.text_encoders import HOST_TEXT_ENCODERS
from accelshim.adapters.vendor_cache import VENDOR_CACHE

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
