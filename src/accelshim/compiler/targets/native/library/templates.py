"""The functions that are made from the templates in csrc/packed and csrc/int8. `instances` lists them all."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from accelshim.compiler.program.formats import FORMATS
from accelshim.compiler.targets.native.library.microkernels import INT8

RUN = 32  # AS_RUN
_BYTE_TYPES = ("int8", "float8_e4m3fn", "float8_e5m2")
_TILE_ROWS = (1, 2, 4)  # the last is AS_DOT_ROWS, and serves any more
_WIDE_DEPTH = 4 * RUN  # the shortest row that csrc/packed/gemv_wide.h reads


class Instance(NamedTuple):
    """The C function `name` in the library `library`. Among a step's arguments, it stands for that function's address.

    `source` is a whole file, which defines the function as AS_NAME.
    """

    library: str
    name: str
    source: str


def _instance(library: str, name: str, header: str, **parameters: int | str) -> Instance:
    """A parameter `rows` becomes the macro AS_ROWS."""
    values = {key: int(value) if isinstance(value, bool) else value for key, value in parameters.items()}
    macros = "".join(f"#define AS_{key.upper()} {value}\n" for key, value in values.items())
    return Instance(library, f"{library}_{name}", f'{macros}#include "{header}"\n')


def _tile_rows(rows: int) -> int:
    return next((tile for tile in _TILE_ROWS if rows <= tile), _TILE_ROWS[-1])


@dataclasses.dataclass(frozen=True)
class Unpacking:
    """One format's functions in C, which share a library. `name` is in formats.py, or is a dtype's of one byte."""

    name: str
    in_half: bool = False

    @property
    def block(self) -> tuple[int, int]:
        """Its values and bytes. A format whose blocks are shorter than a run is read a run at a time."""
        values, size = (FORMATS[self.name][:2]) if self.name in FORMATS else (1, 1)
        return (values, size) if values >= RUN else (RUN, RUN // values * size)

    @property
    def has_bytes(self) -> bool:
        """Whether a value is one byte, so that a row can start anywhere."""
        return self.name not in FORMATS

    @property
    def has_codes(self) -> bool:
        """Whether a value is a small integer times a scale, and perhaps an offset."""
        return FORMATS[self.name].scale is not None if self.name in FORMATS else self.name == "int8"

    def unpacker(self) -> Instance:
        return self._reader("unpack", "packed/unpack.h")

    def float_dot(self, rows: int) -> Instance:
        rows = _tile_rows(rows)
        if not self.has_codes or self.in_half or self.has_bytes or rows > 2:
            return self._reader(f"floats_{rows}", "packed/gemv_float.h", rows=rows)
        return self._instance(f"codes_{rows}", "packed/gemv_codes.h", rows=rows, integers=False)

    def integer_dot(self, rows: int, depth: int, dot: str) -> Instance:
        """`dot` names an int8 microkernel."""
        rows, record, kernel = _tile_rows(rows), FORMATS.get(self.name), INT8[dot]
        is_linear = record is not None and record.values == RUN and not record.codes.levels
        bits = 8 if record is None or record.codes.levels else sum(part.width for part in record.codes.parts)
        is_wide = kernel.decodes_wide and is_linear and depth >= _WIDE_DEPTH and rows <= 2
        if rows > 2 and bits < 8:
            kernel = kernel.for_small_values or kernel
        dot = kernel.dot if rows > 2 or is_wide else kernel.decoding_dot
        choice: dict[str, int | str] = {"dot": f"AS_DOT_{dot.upper()}", "code_bits": bits, "suits_wide": is_wide}
        return self._instance(f"{dot}_{rows}", "packed/gemv_integers.h", rows=rows, **choice)

    def _reader(self, name: str, template: str, **more: int | str) -> Instance:
        """One that works out each value. Only those can round its product with its block's scale to float16."""
        in_half = self.in_half and self.has_codes and not self.has_bytes
        return self._instance(name + "_in_half" * in_half, template, in_half=in_half, **more)

    def _instance(self, name: str, template: str, **more: int | str) -> Instance:
        """With the parameters that csrc/packed/values.h lists."""
        traits: dict[str, int | str] = {"format": self.name, "values": self.block[0], "bytes": self.block[1]}
        traits |= {"group": RUN * self.has_codes, "zero": 0, "signed": True, "has_min": False, "scaled": False}
        if (record := FORMATS.get(self.name)) is not None:
            codes, scale = record.codes, record.scale
            traits |= {"zero": codes.zero, "signed": codes.signed or bool(codes.levels), "scaled": scale is None}
            traits["has_min"] = bool(record.shift or record.minimum)
            if scale is not None and scale.factors is not None:
                traits["group"] = record.values // scale.factors.length
        return _instance(self.name, name, template, **traits | {"in_half": False} | more)


class IntegerLoops(NamedTuple):
    """The fields of an `as_integer_loops`."""

    quantize: Instance
    multiply: Instance
    lane_values: int
    token_lanes: int

    @classmethod
    def of(cls, dot: str, exact: bool) -> IntegerLoops:
        """`dot` names an int8 microkernel. With `exact`, both operands are int8 already, and may not be made small."""
        kernel = INT8[dot] if exact else INT8[dot].for_small_values or INT8[dot]
        macro, rounding = f"AS_DOT_{kernel.dot.upper()}", f"{kernel.dot}_quantize{'_exact' * exact}"
        quantize = _instance("integers", rounding, kernel.quantize, dot=macro, exact=exact)
        multiply = _instance("integers", f"{kernel.name}_multiply", kernel.multiply, dot=macro)
        return cls(quantize, multiply, kernel.lane_values, kernel.token_lanes)


def signed_quantizer(exact: bool) -> Instance:
    """One whose lanes are plain int8s, as torch takes them. It uses no special instruction, so it runs on any CPU."""
    return IntegerLoops.of("dotprod", exact).quantize


def instances(dots: Sequence[str]) -> list[Instance]:
    """All that a plan can ask for, on CPUs that multiply integers with one of these."""
    return sorted(set(_with_repeats(dots)))


def _with_repeats(dots: Sequence[str]) -> Iterator[Instance]:
    halved = [Unpacking(name, in_half=True) for name in FORMATS]
    for unpacking in (*map(Unpacking, (*FORMATS, *_BYTE_TYPES)), *halved):
        yield unpacking.unpacker()
        for rows in _TILE_ROWS:
            yield unpacking.float_dot(rows)
            if unpacking.has_codes:
                yield from (unpacking.integer_dot(rows, depth, dot) for depth in (RUN, _WIDE_DEPTH) for dot in dots)
    for dot in dots:
        for exact in (False, True):
            yield from (*IntegerLoops.of(dot, exact)[:2], signed_quantizer(exact))
