"""All that accelshim does to diffusers and transformers objects."""

from accelshim.adapters.base import Adapter

DEVICE_ADAPTERS: list[Adapter] = []
