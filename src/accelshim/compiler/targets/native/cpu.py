"""This CPU: the instructions that we build for, and a name for it in cache keys. None of it needs a compiler."""

from __future__ import annotations

import functools
import hashlib
import platform

import torch

# torch's name for each extension, and the compiler's. Naming them, where `-march=native` would allow dozens more, lets
# an exported package run on any maker's CPU that has these.
_AVX2 = {"avx2": "avx2", "fma3": "fma", "f16c": "f16c", "bmi": "bmi", "bmi2": "bmi2"}
_AVX512 = {f"avx512_{name}": f"avx512{name}" for name in ("f", "vl", "bw", "dq", "bf16")}
_ARITHMETIC_IN = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
_CACHES = {"L1": "l1d_cache_size", "L2": "l2_cache_size"}
_LEVELS = {"AVX2": _AVX2, "AVX512": _AVX2 | _AVX512}


@functools.cache
def extensions() -> tuple[str, ...]:
    """What we use beyond the architecture's baseline. `ATEN_CPU_CAPABILITY` lowers it for us as it does for torch."""
    present = torch.cpu.get_capabilities()
    level = _LEVELS.get(torch.backends.cpu.get_cpu_capability(), {})
    return tuple(name for known_as, name in level.items() if present.get(known_as))


@functools.cache
def integer_dot() -> str | None:
    """The instruction that int8 matmuls use, as csrc/int8/dot.h names it. None where they would not beat floats."""
    present = torch.cpu.get_capabilities()
    if "avx512f" in extensions():
        return "avx512vnni" if present.get("avx512_vnni") else "avx2"
    if "avx2" in extensions():
        return "avxvnni" if present.get("avx_vnni") else "avx2"
    return "dotprod" if present.get("dot") else None


def cache_sizes() -> dict[str, int]:
    """The bytes in a core's first two levels of data cache, where torch knows them."""
    present = torch.cpu.get_capabilities()
    return {level: size for level in ("L1", "L2") if (size := present.get(_CACHES[level]))}


def has_matrix_units() -> bool:
    return any(map(torch.cpu.get_capabilities().get, ("amx_bf16", "sme")))


def computes_in(dtype: torch.dtype) -> bool:
    """Whether the CPU has arithmetic in this type. Where it has not, torch's kernels are many times slower."""
    return dtype not in _ARITHMETIC_IN or any(map(torch.cpu.get_capabilities().get, _ARITHMETIC_IN[dtype]))


def requirements() -> list[str]:
    """Code that is built here runs wherever all of these hold."""
    return [platform.system(), platform.machine(), *extensions()]


@functools.cache
def cpu_signature() -> str:
    """Equal on two machines only if code built for one runs on the other, and is likely to be as fast there."""
    present = torch.cpu.get_capabilities()
    traits = [present.get("cpu_name"), *sorted(name for name, value in present.items() if value is True), extensions()]
    traits.append(cache_sizes())
    return f"{platform.system()}-{platform.machine()}-{hashlib.sha256(repr(traits).encode()).hexdigest()[:16]}"
