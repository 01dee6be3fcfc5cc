"""Building the model, with its weights left packed. Importing this imports transformers.

It goes through `from_pretrained`, which is given a config, a state dict and a quantizer that makes room for the bytes.
"""

from __future__ import annotations

from typing import Any

import torch
import transformers
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from accelshim.adapters.weights.gguf import weights
from accelshim.adapters.weights.gguf.architectures import ARCHITECTURES, Architecture
from accelshim.adapters.weights.gguf.file import FLOATS, GgufFile, Weight
from accelshim.adapters.weights.gguf.metadata import Metadata
from accelshim.adapters.weights.packed_module import show_values
from accelshim.base.errors import AccelError

_METHOD = "accelshim_gguf"


def load(file: GgufFile, dtype: Any, settings: dict[str, Any]) -> Any:
    """`settings` change the config, or go to `from_pretrained`."""
    if (architecture := ARCHITECTURES.get(file.architecture)) is None:
        raise AccelError(
            f"{file.path} has the architecture {file.architecture}, and load_gguf knows "
            f"{', '.join(sorted(ARCHITECTURES))}. A diffusion model is loaded with diffusers' from_single_file."
        )
    keys, dtype = Metadata(file), _dtype(file, dtype or settings.pop("torch_dtype", None))
    skeleton, settings = _skeleton(keys, architecture, settings)
    state, packed = {}, {}
    for name, weight in weights.read(file, architecture, skeleton, keys.used_tensors):
        if weight.data.ndim > 1 and weight.format != "f32" and FLOATS.get(weight.format) != dtype:
            state[name], packed[name] = weight.data.contiguous(), weight.holding(weight.data.to("meta"))
        else:  # `from_pretrained` casts the vectors, of which some models keep a few in float32
            values = weight.data if weight.format in FLOATS else weight.values()
            state[name] = (values.to(dtype) if values.ndim > 1 else values).contiguous()
    ties = skeleton.all_tied_weights_keys.items()
    packed |= {tied: packed[source] for tied, source in ties if source in packed and tied not in state}
    if packed:
        settings["quantization_config"] = _Packing(packed, dtype)
    model = type(skeleton).from_pretrained(None, config=skeleton.config, state_dict=state, dtype=dtype, **settings)
    model.name_or_path = model.config.name_or_path = str(file.path.parent)
    return model


def _dtype(file: GgufFile, given: Any) -> torch.dtype:
    if given not in (None, "auto"):
        return getattr(torch, given) if isinstance(given, str) else given
    stored = {entry.format for entry in file.tensors.values() if len(entry.shape) > 1}
    return FLOATS[min(stored - {"f32"}, default="f32")] if stored <= FLOATS.keys() else torch.float32


def _skeleton(keys: Metadata, architecture: Architecture, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model on the meta device, and the settings that are not its config's."""
    file = keys.file
    try:
        arguments = architecture.config(keys)
        keys.ignore(*architecture.ignored)
        keys.check_all_used()
        if (kind := arguments.pop("model_type")) not in transformers.CONFIG_MAPPING:
            raise AccelError(f"{file.path} needs a newer transformers, which has the model type {kind}.")
        config, rest = transformers.CONFIG_MAPPING[kind].from_dict(arguments, **settings, return_unused_kwargs=True)
        if file.architecture == "t5encoder":
            loader: Any = transformers.AutoModelForTextEncoding
        else:
            loader = (
                transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
            )
        with torch.device("meta"):
            return loader.from_config(config), rest
    except AccelError:
        raise
    except Exception as error:  # configs and models check their settings in many ways
        raise AccelError(f"The keys of {file.path} make no {file.architecture} model: {error}") from error


class _Packing(QuantizationConfigMixin):
    """`weights` are on the meta device. The quantizer takes them out, so the model's config stays small."""

    def __init__(self, weights: dict[str, Weight], dtype: torch.dtype) -> None:
        self.quant_method: Any = _METHOD
        self.plan: tuple[dict[str, Weight], torch.dtype] | None = weights, dtype

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = False
    is_compileable = True

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.pre_quantized = True
        self.weights, self.dtype = quantization_config.plan
        quantization_config.plan = None

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def update_device_map(self, device_map: Any) -> Any:
        if "disk" in (device_map.values() if isinstance(device_map, dict) else [device_map]):
            raise AccelError("A model from a GGUF file cannot be offloaded to disk.")
        return device_map

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for name, weight in self.weights.items():
            owner, _, last = name.rpartition(".")
            model.get_submodule(owner).register_parameter(last, torch.nn.Parameter(weight.data, requires_grad=False))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        for name, weight in self.weights.items():
            owner, _, last = name.rpartition(".")
            show_values(model.get_submodule(owner), last, weight.format, self.dtype, weight.is_transposed)
        self.weights = {}
        return model
