"""The microkernels keep their tiles in registers, whichever CPU gcc tunes for. A tile on the stack halves the speed."""

import os
import re

import pytest

from accelshim.compiler.targets.native.building.toolchain import COMMON_FLAGS, find_toolchain
from accelshim.compiler.targets.native.declarations import SOURCES
from accelshim.compiler.targets.native.ops.matmul import integer_loops

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"]


def integers(dot):
    return integer_loops(dot, exact=False).fields["multiply"].source


KERNELS = {
    "float, AVX2": ('#include "matmul/microkernel.c"', AVX2, "vfmadd231ps"),
    "float, AVX-512": ('#include "matmul/microkernel.c"', AVX512, "vfmadd231ps"),
    "unpacked, AVX-512": ('#include "matmul/microkernel_unpacked.c"', AVX512, "vfmadd231ps"),
    "int8, AVX-VNNI": (integers("avxvnni"), AVX2, "vpdpbusd"),
    "int8, AVX-512 VNNI": (integers("avx512vnni"), AVX512, "vpdpbusd"),
}


@pytest.mark.parametrize("tuning", ["generic", "znver2", "icelake-server"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_no_sum_goes_through_the_stack(kernel, tuning, tmp_path):
    toolchain, (source, flags, instruction) = find_toolchain(), KERNELS[kernel]
    if "-mavx2" not in toolchain.flags or {"CC", "KERNEL_TEST_CC"} & os.environ.keys():
        pytest.skip("for the ordinary build on x86: a sanitizer's loops are others")
    (tmp_path / "kernel.c").write_text(source)
    flags = [*COMMON_FLAGS, *flags, f"-mtune={tuning}", "-DAS_NAME=kernel", "-I", str(SOURCES)]
    done = toolchain.execute([*flags, "-S", "kernel.c", "-o", "kernel.s"], tmp_path)
    assert done.returncode == 0, done.stdout
    basic_blocks = re.split(r"^\S+:|^\s+j\w+\s.*", (tmp_path / "kernel.s").read_text(), flags=re.MULTILINE)
    hottest = max(basic_blocks, key=lambda block: block.count(instruction))
    assert hottest.count(instruction) >= 24
    assert not re.findall(r"%[yz]mm\d+, -?\d*\(%r[sb]p\)", hottest)
