"""The microkernels keep their tiles in registers, as the wheels have them. A tile on the stack halves the speed."""

import os
import re

import pytest

from accelshim.compiler.targets.native.library import checkout
from accelshim.compiler.targets.native.library.systems import AVX2, AVX512, NEON_BF16, SYSTEMS
from accelshim.compiler.targets.native.library.toolchain import Toolchain, zig_command
from accelshim.compiler.targets.native.ops.matmul import integer_loops


def integers(dot):
    return integer_loops(dot, exact=False).fields["multiply"].source


KERNELS = {
    "float, AVX2": ('#include "matmul/microkernel.c"', AVX2, "vfmadd231ps"),
    "float, AVX-512": ('#include "matmul/microkernel.c"', AVX512, "vfmadd231ps"),
    "unpacked, AVX-512": ('#include "matmul/microkernel_unpacked.c"', AVX512, "vfmadd231ps"),
    "GEMV, AVX2": ('#include "matmul/gemv.c"', AVX2, "vfmadd231ps"),
    "int8, AVX-VNNI": (integers("avxvnni"), AVX2, "vpdpbusd"),
    "int8, AVX-512 VNNI": (integers("avx512vnni"), AVX512, "vpdpbusd"),
    "bfloat16, Arm": ('#include "matmul/microkernel.c"', NEON_BF16, "bfdot"),
    "int8, i8mm": (integers("i8mm"), NEON_BF16, "smmla"),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_no_sum_goes_through_the_stack(kernel, tmp_path):
    source, instructions, instruction = KERNELS[kernel]
    zig = zig_command(SYSTEMS["linux", "aarch64" if instructions is NEON_BF16 else "x86_64"])
    if zig is None or {"CC", "KERNEL_TEST_CC"} & os.environ.keys():
        pytest.skip("for the ordinary build, with ziglang")
    (tmp_path / "kernel.c").write_text(source)
    toolchain = Toolchain(zig, checkout.FOLDER / "zig")
    toolchain.run(tmp_path, *instructions.flags, "-DAS_NAME=kernel", "-S", "kernel.c", "-o", "kernel.s")
    basic_blocks = re.split(
        r"^\S+:|^\s+(?:j\w+|b|b\.\w+|[ct]bn?z)\s.*", (tmp_path / "kernel.s").read_text(), flags=re.MULTILINE
    )
    hottest = max(basic_blocks, key=lambda block: block.count(instruction))
    assert hottest.count(instruction) >= (12 if "GEMV" in kernel else 24)
    assert not re.findall(r"%[yz]mm\d+, -?\d*\(%r[sb]p\)|st[rp]\s+q\d+", hottest)
