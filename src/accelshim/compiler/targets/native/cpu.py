"""This CPU: the instruction sets that it runs, and a name for it in cache keys."""

from __future__ import annotations

import functools
import hashlib
import platform

import torch

from accelshim.compiler.targets.native.library.microkernels import INT8, Microkernel
from accelshim.compiler.targets.native.library.systems import AVX2, AVX512_BF16, InstructionSet, this_system

_ARITHMETIC_IN = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
_MOST_EXTENSIONS = {"AVX2": AVX2.extensions, "AVX512": AVX512_BF16.extensions}  # by torch's level


def _runs(microkernel: Microkernel | None) -> bool:
    return microkernel is None or all(map(torch.cpu.get_capabilities().get, microkernel.features))


@functools.cache
def instruction_sets() -> tuple[InstructionSet, ...]:
    """Those whose kernels run here, the best last. `ATEN_CPU_CAPABILITY` lowers that for us as it does for torch."""
    allowed = _MOST_EXTENSIONS.get(torch.backends.cpu.get_cpu_capability(), {})
    present = set(filter(torch.cpu.get_capabilities().get, allowed))
    built = this_system().instruction_sets
    return tuple(each for each in built if each.extensions.keys() <= present and _runs(each.pairs))


def instruction_set() -> InstructionSet:
    """The one that plans are made for."""
    return instruction_sets()[-1]


def dots(instructions: InstructionSet) -> list[str]:
    """The names of those of its int8 microkernels that this CPU runs, the best first."""
    return [dot for dot in instructions.dots if _runs(INT8[dot])]


@functools.cache
def integer_dot() -> str | None:
    """The name of the microkernel that int8 matmuls use. None where they would not beat floats."""
    return next(iter(dots(instruction_set())), None)


def cache_sizes() -> tuple[int, int]:
    """The bytes in a core's first two levels of data cache; 0 where torch does not know them."""
    present = torch.cpu.get_capabilities()
    return present.get("l1d_cache_size", 0), present.get("l2_cache_size", 0)


def has_matrix_units() -> bool:
    return any(map(torch.cpu.get_capabilities().get, ("amx_bf16", "sme")))


def has_integer_matrix_units() -> bool:
    """Whether torch's int8 matmul has matrix units to use."""
    return bool(torch.cpu.get_capabilities().get("amx_int8"))


def computes_in(dtype: torch.dtype) -> bool:
    """Whether the CPU has arithmetic in this type. Where it has not, torch's kernels are many times slower."""
    return dtype not in _ARITHMETIC_IN or any(map(torch.cpu.get_capabilities().get, _ARITHMETIC_IN[dtype]))


@functools.cache
def cpu_signature() -> str:
    """Equal on two machines only if code built for one runs on the other, and is likely to be as fast there."""
    present = torch.cpu.get_capabilities()
    traits = [present.get("cpu_name"), *sorted(name for name, value in present.items() if value is True)]
    traits += [instruction_set().name, cache_sizes()]
    return f"{platform.system()}-{platform.machine()}-{hashlib.sha256(repr(traits).encode()).hexdigest()[:16]}"
