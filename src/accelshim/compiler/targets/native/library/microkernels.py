"""One record for each instruction that a matmul can multiply with, beside float32's, which every CPU has.

All of them fill the tile of csrc/matmul/microkernel.h: 6 rows by 2 or 4 vectors.
"""

from __future__ import annotations

import dataclasses


@dataclasses.dataclass(frozen=True)
class Microkernel:
    """`features` are what a CPU needs, as `torch.cpu.get_capabilities` names them. `built_for` names the instruction
    sets of systems.py whose libraries have it."""

    name: str
    features: tuple[str, ...]
    built_for: tuple[str, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bfloat16(Microkernel):
    """Multiplies pairs of bfloat16s, in `as_multiply_add` of csrc/matmul/microkernel.h.

    It is compiled into the GEMMs and attention, so an instruction set that has it runs only on CPUs with its features.
    """

    flags: tuple[str, ...] = ()  # those that turn it on, if the instruction set's extensions do not


@dataclasses.dataclass(frozen=True, kw_only=True)
class Int8(Microkernel):
    """Multiplies 8-bit integers, in functions that are made from templates and given to a step as arguments."""

    dot: str  # the dot product of lanes that its templates use, as csrc/int8/dot.h names it
    quantize: str = "int8/quantize.h"
    multiply: str = "int8/multiply.h"
    lane_values: int = 4  # the values in 32 bits of a panel
    token_lanes: int = 16  # the lanes that 64 values of a token take
    decoding_dot: str  # the dot product for one or two rows by a packed weight
    decodes_wide: bool = False  # whether csrc/packed/gemv_wide.h serves those instead, where the format suits it
    for_small_values: Int8 | None = None  # a faster one, whose sums would overflow on the full range of int8


_SHORT_SUMS = Int8(
    "short_sums", ("avx2",), (), dot="short_sums", decoding_dot="avx2", quantize="int8/short_sums_quantize.h",
    token_lanes=24,
)  # fmt: skip

# Of those that a CPU has for one type, the first is used.
MICROKERNELS = (
    Bfloat16("vdpbf16ps", ("avx512_bf16",), ("avx512bf16",)),
    Bfloat16("bfdot", ("bf16",), ("neonbf16",), flags=("-DAS_BFDOT",)),
    Int8("avx512vnni", ("avx512_vnni",), ("avx512", "avx512bf16"), dot="avx512vnni", decoding_dot="avx2",
         decodes_wide=True),
    Int8("avxvnni", ("avx_vnni",), ("avx2",), dot="avxvnni", decoding_dot="avx2"),
    Int8("avx2", ("avx2",), ("avx2", "avx512"), dot="avx2", decoding_dot="avx2", lane_values=2, token_lanes=32,
         for_small_values=_SHORT_SUMS),
    Int8("i8mm", ("i8mm", "dot"), ("neonbf16",), dot="dotprod", decoding_dot="dotprod",
         multiply="int8/multiply_i8mm.h"),
    Int8("dotprod", ("dot",), ("neon", "neonbf16"), dot="dotprod", decoding_dot="dotprod"),
)  # fmt: skip
INT8 = {each.name: each for each in MICROKERNELS if isinstance(each, Int8)}
