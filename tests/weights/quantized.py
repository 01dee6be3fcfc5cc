"""A denoiser in each quantized format, loaded from files by its library's ordinary call."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import diffusers
import torch

from accelshim.compiler.program.formats import FORMATS
from benchmarks import gguf_files

GGUF = (*(name for name in FORMATS if name != "nf4"), "bf16")
OTHERS = ("torchao", "torchao-dynamic", "e4m3", "e5m2", "nf4", "nf4-nested")


def save(model: Any, folder: Path, format: str) -> None:
    if format in GGUF:
        model.save_config(folder)
        gguf_files.write_denoiser(model, folder / f"{format}.gguf", format)
    elif not any(folder.glob("*.safetensors")):
        model.save_pretrained(folder)


def load(cls: Any, folder: Path, format: str, dtype: torch.dtype = torch.float32) -> Any:
    """What `save` wrote. The formats of torchao and bitsandbytes are made from dense weights as those are loaded."""
    if format in GGUF:
        config = diffusers.GGUFQuantizationConfig(compute_dtype=dtype)
        path = str(folder / f"{format}.gguf")
        return cls.from_single_file(path, config=str(folder), quantization_config=config, torch_dtype=dtype)
    if format.startswith("torchao"):
        from torchao import quantization

        scheme = "Int8DynamicActivationInt8WeightConfig" if format.endswith("dynamic") else "Int8WeightOnlyConfig"
        config = diffusers.TorchAoConfig(getattr(quantization, scheme)())
        return cls.from_pretrained(folder, quantization_config=config, torch_dtype=dtype)
    model = cls.from_pretrained(folder, torch_dtype=dtype)
    if format.startswith(("nf4", "fp4")):
        return _in_four_bits(model, format[:3], format.endswith("nested"))
    model.enable_layerwise_casting({"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}[format], dtype)
    return model


def _in_four_bits(model: Any, kind: str, nested: bool) -> Any:
    """With bitsandbytes' own layers: diffusers' `BitsAndBytesConfig` refuses a machine with no GPU."""
    from bitsandbytes.nn import Linear4bit

    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            sizes = layer.in_features, layer.out_features, layer.bias is not None
            packed = Linear4bit(*sizes, layer.weight.dtype, nested, kind, device="meta")
            weight = type(packed.weight)(layer.weight.data, False, compress_statistics=nested, quant_type=kind)
            packed.weight, packed.bias = weight, layer.bias
            model.set_submodule(name, packed.to("cpu").eval())
    model.is_loaded_in_4bit = True  # by which peft knows these layers
    return model
