"""The tensors of a GGUF file, as they are stored. The `gguf` package reads its header."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from accelshim.base.errors import AccelError, UnavailableError
from accelshim.compiler.program.formats import FORMATS

FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_MAGIC = b"GGUF"


class Entry(NamedTuple):
    """`format` is in FORMATS or in FLOATS. The last of `shape` counts bytes."""

    format: str
    shape: tuple[int, ...]
    offset: int


class GgufFile(NamedTuple):
    path: Path
    architecture: str
    tensors: dict[str, Entry]

    @classmethod
    def open(cls, path: Path) -> GgufFile:
        """Raises AccelError, with the cause, for a file that cannot be loaded."""
        reader = open_reader(path)
        if (architecture := reader.get_field("general.architecture")) is None:
            raise AccelError(f"{path} names no architecture, so it is no model for transformers.")
        if (parts := reader.get_field("split.count")) is not None and parts.contents() > 1:
            raise AccelError(f"{path} is one of {parts.contents()} parts. Join them with llama-gguf-split --merge.")
        if reader.byte_order != "I":
            raise AccelError(f"{path} was written for a CPU of the other byte order.")
        tensors = {}
        for tensor in reader.tensors:
            if (format := tensor.tensor_type.name.lower()) not in FORMATS and format not in FLOATS:
                known = ", ".join(name.upper() for name in (*FORMATS, *FLOATS) if name != "nf4")
                raise AccelError(
                    f"{path} stores {tensor.name} as {format.upper()}, which accelshim cannot keep packed. Take a file "
                    f"in {known}, or load this one dense, with from_pretrained(..., gguf_file=...)."
                )
            *outer, last = tensor.data.shape
            tensors[tensor.name] = Entry(format, (*outer, last * tensor.data.itemsize), int(tensor.data_offset))
        return cls(path, architecture.contents(), tensors)

    def read(self, name: str) -> torch.Tensor:
        """Floats, or the bytes of a quantized tensor. They are a copy, so the file may change afterwards."""
        format, shape, offset = self.tensors[name]
        data = torch.from_numpy(np.fromfile(self.path, np.uint8, int(np.prod(shape)), offset=offset)).view(shape)
        return data.view(FLOATS[format]) if format in FLOATS else data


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
