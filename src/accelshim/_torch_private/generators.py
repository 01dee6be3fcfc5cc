"""Where a CPU generator keeps its engine, and the mutex that torch holds while it draws."""

from __future__ import annotations

import ctypes
import struct

import torch

_HEAD = 16  # a CPUGeneratorImpl begins with a vtable and its reference counts, and the mutex follows
_MIDDLE = 24  # between the mutex and the engine: the device, the dispatch keys and the Python object
_CPU_DEVICE = b"\x00\xff"  # its type and its index
_ENGINE = struct.Struct("Qi?II")  # `as_twister` of csrc/sampling/sampling.h, up to its first word


def engine_and_mutex(generator: torch.Generator, mutex_bytes: int) -> tuple[int, int]:
    """Their addresses, if `is_laid_out`. They are good for as long as the generator lives."""
    mutex = generator._cdata + _HEAD  # type: ignore[attr-defined]
    return mutex + mutex_bytes + _MIDDLE, mutex


def is_laid_out(mutex_bytes: int) -> bool:
    """Whether a new generator has its device after the mutex's place, and its seed in the engine's. It only reads."""
    seed = 0x1234_5678_9ABC_DEF0
    generator = torch.Generator().manual_seed(seed)
    if not mutex_bytes or not hasattr(generator, "_cdata"):
        return False
    engine, mutex = engine_and_mutex(generator, mutex_bytes)
    start = _ENGINE.unpack(ctypes.string_at(engine, _ENGINE.size))
    return ctypes.string_at(mutex + mutex_bytes, 2) == _CPU_DEVICE and start == (seed, 1, True, 0, seed & 0xFFFF_FFFF)
