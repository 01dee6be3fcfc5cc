"""What a device can and cannot do. Code asks this record, never the device's name."""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Device:
    """The defaults are every restriction, which is what an unknown device gets."""

    name: str
    float64: bool = False
    complex: bool = False
    int64: bool = False
    rng: bool = False
    host_timesteps: bool = True
    static_shapes: bool = True
    chunk_as_slices: bool = True
    training: bool = False
    process_group: str = "gloo"
    default_target: str = "torch"
