"""Writes GGUF files of a model at hand, for the benchmarks and the tests."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from accelshim.compiler.program.formats import FORMATS

_SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "rope.dimension_count": "head_dim",
    "vocab_size": "vocab_size",
}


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


def write(writer: gguf.GGUFWriter, tensors: dict[str, torch.Tensor], format: str) -> None:
    """Each weight whose rows are whole blocks is stored in `format`, and the rest as float32."""
    kind = gguf.GGMLQuantizationType[format.upper()]
    for name, tensor in tensors.items():
        if tensor.ndim in (2, 3) and name.endswith("weight") and tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0:
            writer.add_tensor(name, quantized(tensor.contiguous(), format), raw_dtype=kind)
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
    config, writer = model.config, gguf.GGUFWriter(path, architecture)
    for key, name in _SIZES.items():
        if getattr(config, name, None) is not None:
            writer.add_uint32(f"{architecture}.{key}", getattr(config, name))
    if hasattr(config, "rms_norm_eps"):
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters.get("rope_theta", 10000.0))
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(code, config.num_hidden_layers), {}
    for name, weight in model.named_parameters():
        short = name.removeprefix("transformer.")
        theirs = names.get_name(name, (".weight", ".bias")) or names.get_name(short, (".weight", ".bias")) or name
        if architecture == "llama" and theirs.endswith(("attn_q.weight", "attn_k.weight")):
            # Its RoPE pairs neighbours, where transformers' pairs halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        tensors[theirs] = weight
    return writer, tensors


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
