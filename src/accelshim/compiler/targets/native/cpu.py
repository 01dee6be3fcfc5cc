"""This CPU: the instructions that we build for, and a name for it in cache keys. None of it needs a compiler."""

from __future__ import annotations

import functools
import hashlib
import platform
from typing import NamedTuple

import torch

# torch's name for each extension, and the compiler's. Naming them, where `-march=native` would allow dozens more, lets
# an exported package run on any maker's CPU that has these.
_AVX2 = {"avx2": "avx2", "fma3": "fma", "f16c": "f16c", "bmi": "bmi", "bmi2": "bmi2"}
_AVX512 = {f"avx512_{name}": f"avx512{name}" for name in ("f", "vl", "bw", "dq", "bf16")}
_ARITHMETIC_IN = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
_LEVELS = {"AVX2": _AVX2, "AVX512": _AVX2 | _AVX512}


@functools.cache
def extensions() -> tuple[str, ...]:
    """What we use beyond the architecture's baseline. `ATEN_CPU_CAPABILITY` lowers it for us as it does for torch."""
    present = torch.cpu.get_capabilities()
    level = _LEVELS.get(torch.backends.cpu.get_cpu_capability(), {})
    return tuple(name for known_as, name in level.items() if present.get(known_as))


class ByteDot(NamedTuple):
    """An instruction set for the dot product of bytes, and the compiler's flags for it."""

    name: str
    flags: tuple[str, ...]


@functools.cache
def byte_dot_product() -> ByteDot | None:
    """What int8 matmuls are built on. None where they would not beat float32, as with AVX-512 that has no VNNI."""
    present = torch.cpu.get_capabilities()
    if "avx512f" in extensions():
        return ByteDot("avx512vnni", ("-mavx512vnni",)) if present.get("avx512_vnni") else None
    if "avx2" in extensions():
        return ByteDot("avxvnni", ("-mavxvnni",)) if present.get("avx_vnni") else ByteDot("avx2", ())
    return ByteDot("dotprod", ("-march=armv8.2-a+dotprod",)) if present.get("dot") else None


def computes_in(dtype: torch.dtype) -> bool:
    """Whether the CPU has arithmetic in this type. Where it has not, torch's kernels are many times slower."""
    return dtype not in _ARITHMETIC_IN or any(map(torch.cpu.get_capabilities().get, _ARITHMETIC_IN[dtype]))


def requirements(int8: bool = False) -> list[str]:
    """Code that is built here runs wherever all of these hold."""
    dot = byte_dot_product() if int8 else None
    return [platform.system(), platform.machine(), *extensions(), *([dot.name] if dot else [])]


@functools.cache
def cpu_signature() -> str:
    """Equal on two machines only if code built for one runs on the other, and is likely to be as fast there."""
    present = torch.cpu.get_capabilities()
    traits = [present.get("cpu_name"), *sorted(name for name, value in present.items() if value is True), extensions()]
    return f"{platform.system()}-{platform.machine()}-{hashlib.sha256(repr(traits).encode()).hexdigest()[:16]}"
