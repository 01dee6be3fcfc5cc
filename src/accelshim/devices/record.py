"""What a device can and cannot do. Code asks this record, never the device's name."""

from __future__ import annotations

import dataclasses
import re

import torch

from accelshim.base.errors import OptionError

NARROWER_FLOATS = {torch.float64: torch.float32, torch.complex128: torch.complex64}


@dataclasses.dataclass(frozen=True)
class Device:
    """The defaults are every restriction, which is what an unknown device gets.

    Attributes:
        name: The torch device type, as in `torch.device(name)`.
        float64: It can hold and compute float64.
        complex: Its kernels take complex numbers.
        int64: It can do arithmetic in int64. Every device is expected to store int64 and index with it.
        rng: Noise is drawn on the device. If not, it is drawn on the CPU and copied.
        host_timesteps: Reading a number back stalls it, so a scheduler's tables stay on the host.
        static_shapes: Every new shape costs a build.
        chunk_as_slices: Its compiler wants `chunk` and `split` written as slices.
        flash_attention_multiple: Its attention kernel takes queries whose length is a multiple of this; 0 if none.
        training: It can run a backward pass.
        process_group: The `torch.distributed` backend for it.
        default_target: The compiler target to try first.
        priority: `device="auto"` takes the usable device with the highest.
        package: The module whose import makes the device known to torch, if one is needed.
        probe_with_op: Run a one-element op before calling it usable. Off where that must not start the runtime.
        cache_variable: The environment variable that tells its runtime where to keep binaries.
        grouped_attention: Its SDPA keeps its fast kernel for fewer key heads than query heads, even with a mask.
    """

    name: str
    float64: bool = False
    complex: bool = False
    int64: bool = False
    rng: bool = False
    host_timesteps: bool = True
    static_shapes: bool = True
    chunk_as_slices: bool = True
    flash_attention_multiple: int = 0
    training: bool = False
    process_group: str = "gloo"
    default_target: str = "torch"
    priority: int = 10
    package: str = ""
    probe_with_op: bool = True
    cache_variable: str = ""
    grouped_attention: bool = dataclasses.field(default=False, repr=False)  # exported packages are keyed by the repr

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if type(value).__name__ != field.type:
                raise OptionError(f"Device({field.name}={value!r}) is not valid: pass a {field.type}.")
        if self.name == "auto" or not re.fullmatch(r"[A-Za-z_]+", self.name):
            raise OptionError(
                f"{self.name!r} cannot name a device: pass a torch device type, of letters and underscores."
            )

    def draws_on_host(self, host_rng: bool | None) -> bool:
        """Whether noise is drawn on the CPU, given the `host_rng` option."""
        return not self.rng if host_rng is None else host_rng

    def narrowed(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which this device computes what was asked for in `dtype`."""
        if dtype is torch.int64 and not self.int64:
            return torch.int32
        return dtype if self.float64 else NARROWER_FLOATS.get(dtype, dtype)
