"""The default target on the CPU: generated C loops between calls of our own kernels, one native call a region."""

from accelshim.compiler.targets.native.cpu import cpu_signature
from accelshim.compiler.targets.native.profiling import profile
from accelshim.compiler.targets.native.target import NativeTarget
from accelshim.compiler.targets.native.toolchain import describe

__all__ = ["NativeTarget", "cpu_signature", "describe", "profile"]
