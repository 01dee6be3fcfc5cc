"""The kernels' argument structs and enums, read from the C headers so that each is declared once.

`static_checks` has the C compiler confirm every size, offset and value that is read here.
"""

from __future__ import annotations

import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

SOURCES = Path(__file__).with_name("csrc")


class _Field(NamedTuple):
    type: str  # a struct's name, "double", or any other for one word
    offset: int  # in words
    length: int | None  # of an array; 0 for a flexible one


def _read_headers() -> tuple[dict[str, str], dict[str, int], dict[str, dict[str, _Field]], dict[str, int]]:
    text = "".join((SOURCES / name).read_text(encoding="utf-8") for name in ("weight_formats.h", "kernels.h"))
    text = re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)
    formats = {name: code for code, name in re.findall(r"\bX\((AS_\w+), (\w+),", text)}
    text = text.replace("AS_WEIGHT_FORMATS(AS_CODE, )", "".join(f"{code}," for code in formats.values()))
    constants, layouts = {}, {}
    sizes: dict[str, int] = {}
    for body in re.findall(r"enum [\w ]*\{(.*?)\}", text, re.DOTALL):
        for position, (name, given) in enumerate(re.findall(r"(\w+)(?: = (\d+))?", body)):
            constants[name] = int(given or position)
    for body, name in re.findall(r"typedef struct \{(.*?)\} (\w+);", text, re.DOTALL):
        fields, size = {}, 0
        for type_, declarators in re.findall(r"(?:const |struct )?(\w+) (.*?);", body):
            for star, field, array, bound in re.findall(r"(\*?)(\w+)(\[(\w*)\])?", declarators):
                length = int(constants.get(bound, bound or 0)) if array else None
                fields[field] = _Field(star or type_, size, length)
                size += sizes.get(star or type_, 1) * (1 if length is None else length)
        layouts[name], sizes[name] = fields, size
    return formats, constants, layouts, sizes


WEIGHT_FORMATS, CONSTANTS, _LAYOUTS, SIZES = _read_headers()  # sizes are in words


class Struct(NamedTuple):
    """`words` stops after the last element given for an array that ends the struct."""

    name: str
    fields: dict[str, Any]
    words: list[Any]


def pack(name: str, **values: Any) -> Struct:
    """The C struct `name`. Fields that are left out are 0. Anything but a number or a struct is kept as one word."""
    layout, words = _LAYOUTS[name], [0] * SIZES[name]
    for key, value in values.items():
        field = layout[key]
        items, flat = [value] if field.length is None else value, []
        if field.length and len(items) > field.length:
            raise ValueError(f"{name}.{key} holds {field.length} elements, not {len(items)}")
        for item in items:
            if field.type in SIZES and not (isinstance(item, Struct) and item.name == field.type):
                raise TypeError(f"{name}.{key} must be an {field.type}")
            if isinstance(item, Struct):
                flat += item.words + [0] * (SIZES[item.name] - len(item.words))
            else:
                is_double = field.type == "double" and isinstance(item, int | float)
                flat.append(struct.unpack("q", struct.pack("d", item))[0] if is_double else item)
        words[field.offset : None if key == next(reversed(layout)) else field.offset + len(flat)] = flat
    return Struct(name, values, words)


def static_checks() -> str:
    """A C file that compiles only if the compiler reads the headers as we did."""
    claims = [f"{name} == {value}" for name, value in CONSTANTS.items()]
    for name, fields in _LAYOUTS.items():
        claims.append(f"sizeof({name}) == {8 * SIZES[name]}")
        claims += (f"__builtin_offsetof({name}, {key}) == {8 * field.offset}" for key, field in fields.items())
    return '#include "weight_formats.h"\n' + "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
