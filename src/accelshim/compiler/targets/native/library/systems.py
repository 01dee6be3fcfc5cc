"""The instruction sets that the kernels are built for, and the systems that have a wheel."""

from __future__ import annotations

import platform
import sys
import sysconfig
from typing import NamedTuple

from accelshim.compiler.targets.native.library.microkernels import INT8, MICROKERNELS, Bfloat16


class InstructionSet(NamedTuple):
    """One build of the kernels. `extensions` maps torch's name for each to the compiler's."""

    name: str
    extensions: dict[str, str]

    @property
    def dots(self) -> tuple[str, ...]:
        """The names of its int8 microkernels, the best first."""
        return tuple(name for name, each in INT8.items() if self.name in each.built_for)

    @property
    def pairs(self) -> Bfloat16 | None:
        """Its bfloat16 microkernel."""
        return next((each for each in MICROKERNELS if isinstance(each, Bfloat16) and self.name in each.built_for), None)

    @property
    def flags(self) -> list[str]:
        return [*(f"-m{name}" for name in self.extensions.values()), *(self.pairs.flags if self.pairs else ())]


def _avx512(*names: str) -> dict[str, str]:
    return {f"avx512_{name}": f"avx512{name}" for name in names}


BASELINE = InstructionSet("baseline", {})
NEON = InstructionSet("neon", {})
NEON_BF16 = InstructionSet("neonbf16", {})  # for Armv8.6, which brought bf16 and i8mm together
AVX2 = InstructionSet("avx2", {"avx2": "avx2", "fma3": "fma", "f16c": "f16c", "bmi": "bmi", "bmi2": "bmi2"})
AVX512 = InstructionSet("avx512", AVX2.extensions | _avx512("f", "vl", "bw", "dq"))
AVX512_BF16 = InstructionSet("avx512bf16", AVX512.extensions | _avx512("vnni", "bf16"))
_X86 = (BASELINE, AVX2, AVX512, AVX512_BF16)


class System(NamedTuple):
    """`tag` ends a wheel's name, and `zig_target` is for `zig cc -target`. The best instruction set comes last."""

    tag: str
    zig_target: str
    instruction_sets: tuple[InstructionSet, ...]
    suffix: str = ".so"


# By `sys.platform` and `platform.machine()`. torch's own wheels need glibc 2.28 too.
SYSTEMS = {
    ("linux", "x86_64"): System("manylinux_2_28_x86_64", "x86_64-linux-gnu.2.28", _X86),
    ("linux", "aarch64"): System("manylinux_2_28_aarch64", "aarch64-linux-gnu.2.28", (NEON, NEON_BF16)),
    # In published measurements, Apple's cores do no more work with those two than with float32 and the dot product.
    ("darwin", "arm64"): System("macosx_11_0_arm64", "aarch64-macos.11.0", (NEON,)),
    ("win32", "AMD64"): System("win_amd64", "x86_64-windows-gnu", _X86, ".dll"),
}


def this_system() -> System:
    """One that is not in the table gets portable C, built for the very machine that installs it."""
    if (key := (sys.platform, platform.machine())) in SYSTEMS:
        return SYSTEMS[key]
    tag = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    return System(tag, "native", (BASELINE,), ".dll" if sys.platform == "win32" else ".so")
