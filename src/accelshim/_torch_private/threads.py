"""The way to torch's thread pool from C."""

from accelshim._torch_private import lazy

NAMES = {"extension_file": "torch._C:__file__"}

__getattr__ = lazy(globals(), NAMES)
