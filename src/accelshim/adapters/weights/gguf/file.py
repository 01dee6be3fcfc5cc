"""The keys and tensors of a GGUF file, as they are stored. The `gguf` package reads its header."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from accelshim.base.errors import AccelError, UnavailableError
from accelshim.compiler.program.formats import FORMATS
from accelshim.compiler.unpacking import unpacked

FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_MAGIC = b"GGUF"
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class Weight(NamedTuple):
    """`data` holds floats, or the bytes of a format in FORMATS. With `is_transposed`, a row of bytes is a column."""

    data: torch.Tensor
    format: str
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its values."""
        *outer, last = self.data.shape
        if record := FORMATS.get(self.format):
            last = last // record.bytes * record.values
        return (last, *outer) if self.is_transposed else (*outer, last)

    def holding(self, data: torch.Tensor) -> Weight:
        return Weight(data, self.format, self.is_transposed)

    def values(self) -> torch.Tensor:
        """In float32."""
        if self.format in FLOATS:
            values = self.data.float()
        else:
            values = unpacked(self.data, None, self.format, False, torch.float32)
        return values.T if self.is_transposed else values


class Entry(NamedTuple):
    """Where a tensor lies. `format` is in FORMATS or in FLOATS, and `shape` counts values."""

    format: str
    shape: tuple[int, ...]
    path: Path
    offset: int
    size: int

    def read(self) -> Weight:
        """It is a copy, so the file may change afterwards."""
        data = torch.from_numpy(np.fromfile(self.path, np.uint8, self.size, offset=self.offset))
        data = data.view(*self.shape[:-1], self.size // math.prod(self.shape[:-1]))
        return Weight(data.view(FLOATS[self.format]) if self.format in FLOATS else data, self.format)


class GgufFile(NamedTuple):
    """`fields` are the gguf package's, by key. `tensors` are those of all parts."""

    path: Path
    architecture: str
    fields: dict[str, Any]
    tensors: dict[str, Entry]

    @classmethod
    def open(cls, path: Path) -> GgufFile:
        """`path` may be any part of a split file. Raises AccelError, with the cause, for one that cannot be loaded."""
        first, *others = paths = [path.with_name(name) for name in part_names(path.name)]
        if absent := [part.name for part in paths if not part.is_file()]:
            raise AccelError(f"{path} is one of {len(paths)} parts, and {', '.join(absent)} must lie beside it.")
        reader = open_reader(first)
        if (count := reader.get_field("split.count")) is not None and count.contents() > len(paths):
            name = f"NAME-00001-of-{count.contents():05}.gguf"
            raise AccelError(f"{path} is one of {count.contents()} parts, which must keep their names, as in {name}.")
        if (architecture := reader.get_field("general.architecture")) is None:
            raise AccelError(f"{path} names no architecture, so it is no model for transformers.")
        tensors = _entries(first, reader)
        for part in others:
            tensors |= _entries(part, open_reader(part))
        return cls(first, architecture.contents(), reader.fields, tensors)


def part_names(filename: str) -> list[str]:
    """The names of all parts of a split file, from that of one. A whole file is its own only part."""
    if not (match := _PART.fullmatch(filename)) or not int(match[2]):
        return [filename]
    return [f"{match[1]}-{number + 1:05}-of-{match[2]}.gguf" for number in range(int(match[2]))]


def _entries(path: Path, reader: Any) -> dict[str, Entry]:
    if reader.byte_order != "I":
        raise AccelError(f"{path} was written for a CPU of the other byte order.")
    entries = {}
    for tensor in reader.tensors:
        if (format := tensor.tensor_type.name.lower()) not in FORMATS and format not in FLOATS:
            known = ", ".join(name.upper() for name in (*FORMATS, *FLOATS) if name != "nf4")
            raise AccelError(
                f"{path} stores {tensor.name} as {format.upper()}, which accelshim cannot keep packed. Take a file "
                f"in {known}, or load this one dense, with from_pretrained(..., gguf_file=...)."
            )
        shape = tuple(map(int, reversed(tensor.shape)))
        entries[tensor.name] = Entry(format, shape, path, int(tensor.data_offset), int(tensor.n_bytes))
    return entries


def open_reader(path: Path) -> Any:
    """The gguf package's. Raises AccelError for a file that is foreign or cut off."""
    try:
        import gguf
    except ImportError as error:
        raise UnavailableError("A GGUF file needs the gguf package. Install it with: pip install gguf") from error
    with path.open("rb") as file:
        if (start := file.read(len(_MAGIC))) != _MAGIC:
            raise AccelError(f"{path} is no GGUF file: " + (f"it starts with {start!r}." if start else "it is empty."))
    try:
        return gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        if "GGMLQuantizationType" in str(error) or "version" in str(error):
            raise AccelError(f"{path} is not supported by this release of the gguf package: {error}.") from error
        size = f"{path.stat().st_size:,} bytes"
        raise AccelError(f"{path} is cut off or damaged ({size}; {error}). Download it again.") from error
