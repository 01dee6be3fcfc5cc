"""The formats of quantized weights: how many values a block holds, in how many bytes, and where their parts lie.

`fused_ops.unpack` and `composites.py` both read a format from its record. To add one, add a record here and its
functions in the native target's csrc/packed/formats.h.
"""

from __future__ import annotations

from typing import NamedTuple


class Bits(NamedTuple):
    """Fields of `width` bits in `size` bytes from `offset` on, which become a number's bits from `place` up.

    The bytes are taken `run` at a time: first the lowest field of each, then the next field of each, and so on. Where
    the layout is less regular, `pick` says which of those fields belong to the numbers, in order.
    """

    offset: int
    size: int
    width: int
    run: int
    place: int = 0
    pick: tuple[int, ...] = ()


class Numbers(NamedTuple):
    """Each is the sum of its `parts`, less `zero`; or with `levels`, the level which that sum selects."""

    parts: tuple[Bits, ...]
    zero: int = 0
    signed: bool = False  # for whole bytes
    levels: tuple[float, ...] = ()

    @property
    def length(self) -> int:
        first = self.parts[0]
        return len(first.pick) or first.size * 8 // first.width


class Term(NamedTuple):
    """The float16 at `offset`; or with `factors`, its product with each, one for each equal group of the block."""

    offset: int
    factors: Numbers | None = None


class Format(NamedTuple):
    """A value is scale * code, plus `shift` or less `minimum`. A format with no `scale` has its scales apart."""

    values: int
    bytes: int
    codes: Numbers
    scale: Term | None = None
    shift: Term | None = None
    minimum: Term | None = None


def _numbers(*parts: Bits, zero: int = 0, signed: bool = False, levels: tuple[float, ...] = ()) -> Numbers:
    return Numbers(parts, zero, signed, levels)


def _nibbles(offset: int) -> Bits:
    return Bits(offset, 16, 4, 16)


def _six_bits(first: int, nibble: int) -> Numbers:
    """Q4_K's eight scales or mins, in fields of two bits of its 12 bytes, where field 12 * i + j is the i-th of byte j.

    Four are the low bits of the bytes from `first` on. The others have their top bits there, and the rest in one nibble
    of the last four bytes.
    """
    own, last = range(first, first + 4), range(8, 12)
    later = ([24 * nibble + j for j in last], [24 * nibble + 12 + j for j in last], [36 + j for j in own])
    return _numbers(*(Bits(4, 12, 2, 12, 2 * i, (*(12 * i + j for j in own), *later[i])) for i in range(3)))


_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_NF4 = (
    *(-1.0, -0.696192801, -0.525073051, -0.394917488, -0.284441382, -0.18477343, -0.0910500363, 0.0),
    *(0.0795802996, 0.160930201, 0.246112302, 0.337915242, 0.440709829, 0.562617004, 0.722956836, 1.0),
)
_FIRST = Term(0)
_K_SCALE, _K_MINIMUM = Term(0, _six_bits(0, 0)), Term(2, _six_bits(4, 1))

# All but the last are GGUF's, under its names in lower case. The last is that of bitsandbytes.
FORMATS = {
    "q4_0": Format(32, 18, _numbers(_nibbles(2), zero=8), _FIRST),
    "q4_1": Format(32, 20, _numbers(_nibbles(4)), _FIRST, shift=Term(2)),
    "q5_0": Format(32, 22, _numbers(_nibbles(6), Bits(2, 4, 1, 1, 4), zero=16), _FIRST),
    "q5_1": Format(32, 24, _numbers(_nibbles(8), Bits(4, 4, 1, 1, 4)), _FIRST, shift=Term(2)),
    "q8_0": Format(32, 34, _numbers(Bits(2, 32, 8, 32), signed=True), _FIRST),
    "iq4_nl": Format(32, 18, _numbers(_nibbles(2), levels=_NONLINEAR), _FIRST),
    "q2_k": Format(
        256,
        84,
        _numbers(Bits(16, 64, 2, 32)),
        Term(80, _numbers(Bits(0, 16, 4, 16, pick=tuple(range(16))))),
        minimum=Term(82, _numbers(Bits(0, 16, 4, 16, pick=tuple(range(16, 32))))),
    ),
    "q3_k": Format(
        256,
        110,
        _numbers(Bits(32, 64, 2, 32), Bits(0, 32, 1, 32, 2), zero=4),
        Term(108, _numbers(Bits(96, 8, 4, 8), Bits(104, 4, 2, 4, 4), zero=32)),
    ),
    "q4_k": Format(256, 144, _numbers(Bits(16, 128, 4, 32)), _K_SCALE, minimum=_K_MINIMUM),
    "q5_k": Format(256, 176, _numbers(Bits(48, 128, 4, 32), Bits(16, 32, 1, 32, 4)), _K_SCALE, minimum=_K_MINIMUM),
    "q6_k": Format(
        256,
        210,
        _numbers(Bits(0, 128, 4, 64), Bits(128, 64, 2, 32, 4), zero=32),
        Term(208, _numbers(Bits(192, 16, 8, 16), signed=True)),
    ),
    "iq4_xs": Format(
        256,
        136,
        _numbers(Bits(8, 128, 4, 16), levels=_NONLINEAR),
        Term(0, _numbers(Bits(4, 4, 4, 1), Bits(2, 2, 2, 1, 4), zero=32)),
    ),
    "nf4": Format(2, 1, _numbers(Bits(0, 1, 4, 1, pick=(1, 0)), levels=_NF4)),
}
