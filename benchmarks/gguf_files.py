"""Writes GGUF files of a model at hand, for the benchmarks and the tests."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from accelshim.compiler.program.formats import FORMATS
from benchmarks import gguf_converter


def quantized(weight: torch.Tensor, format: str) -> np.ndarray:
    """Its bytes. The gguf package cannot quantize to the K and IQ formats: those get random blocks of a like size."""
    kind, values = gguf.GGMLQuantizationType[format.upper()], weight.detach().float().numpy()
    try:
        return gguf.quantize(values, kind)
    except NotImplementedError:
        record, random = FORMATS[format], np.random.default_rng(int(abs(values.flat[0]) * 1e6))
    blocks = random.integers(0, 256, (values.size // record.values, record.bytes), np.uint8)

    def set_scales(scale: float) -> None:
        middle = ((1 << sum(bits.width for bits in record.codes.parts)) - 1) / 2  # a minimum that centres the codes
        for term, number in ((record.scale, scale), (record.minimum, scale * middle)):
            if term is not None:
                blocks[:, term.offset : term.offset + 2] = np.array([number], np.float16).view(np.uint8)

    set_scales(1.0)
    set_scales(values.flat[:65536].std() / gguf.dequantize(blocks[:256], kind).std())
    return blocks.reshape(*values.shape[:-1], -1)


def write(writer: gguf.GGUFWriter, tensors: dict[str, torch.Tensor], format: str | Callable[[str], str]) -> None:
    """Each weight whose rows are whole blocks is stored in `format`, which may depend on its name."""
    for name, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType[(format(name) if callable(format) else format).upper()]
        if tensor.ndim in (2, 3) and name.endswith("weight") and tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0:
            writer.add_tensor(name, quantized(tensor.contiguous(), kind.name.lower()), raw_dtype=kind)
        else:
            writer.add_tensor(name, tensor.detach().float().contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_denoiser(model: Any, path: Path, format: str) -> None:
    """Under diffusers' own names, which `from_single_file` takes as they are."""
    write(gguf.GGUFWriter(path, "flux"), model.state_dict(), format)


def language_writer(model: Any, path: Path, architecture: str) -> tuple[gguf.GGUFWriter, dict[str, torch.Tensor]]:
    """A writer that has the model's sizes and no tokenizer, and the tensors under llama.cpp's names."""
    keys, tensors = gguf_converter.convert(model, architecture)
    return writer_with(keys, path, architecture), tensors


def writer_with(keys: dict[str, Any], path: Path, architecture: str, **settings: Any) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, architecture, **settings)
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in keys.items():
        adders.get(type(value), writer.add_array)(f"{architecture}.{key}", value)
    return writer


def add_letters(writer: gguf.GGUFWriter) -> None:
    """A tokenizer of 97 tokens."""
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([*map(chr, range(33, 127)), "Ġ", "Ċ", "ab"])
    writer.add_token_types([1] * 97)
    writer.add_token_merges(["a b"] * 2)  # transformers 5.17 takes a list of one for a string
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)


def write_llama(model: Any, path: Path, format: str) -> None:
    writer, tensors = language_writer(model, path, "llama")
    writer.add_tokenizer_model("none")
    write(writer, tensors, format)
