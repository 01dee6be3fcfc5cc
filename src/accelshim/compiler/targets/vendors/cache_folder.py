"""Where a vendor's runtime keeps the binaries that it builds."""

from __future__ import annotations

import os

from accelshim.base.options import Options
from accelshim.devices import Device
from accelshim.store.cache import Cache


def point_runtime_at_cache(device: Device, options: Options) -> None:
    """Set the runtime's variable to a folder inside our cache, unless it is set. Its own default is temporary.

    The runtime reads it once, so the first choice stands for the rest of the process.
    """
    if device.cache_variable and not os.environ.get(device.cache_variable):
        os.environ[device.cache_variable] = str(Cache(options.cache_dir).folder / device.name)
