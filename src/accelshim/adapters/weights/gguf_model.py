"""Loading a transformers model from a GGUF file with its weights left packed. Importing this imports transformers.

It goes through `from_pretrained`, with transformers' own config, names and conversions. Only its quantizer is ours.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gguf
import torch
import transformers

from accelshim.adapters import interception
from accelshim.adapters.compat import transformers as compat
from accelshim.adapters.weights.gguf_file import FLOATS, GgufFile
from accelshim.adapters.weights.packed_module import show_values
from accelshim.base.errors import AccelError
from accelshim.base.thread_state import PerThread
from accelshim.compiler.program.formats import FORMATS

_loading: PerThread[GgufFile | None] = PerThread(None)


def load(file: GgufFile, dtype: Any, settings: dict[str, Any]) -> Any:
    """`settings` go to `from_pretrained`."""
    where: dict[str, Any] = {"pretrained_model_name_or_path": file.path.parent, "gguf_file": str(file.path)}
    try:
        config, settings = transformers.AutoConfig.from_pretrained(**where, **settings, return_unused_kwargs=True)
    except (ValueError, KeyError) as error:
        raise AccelError(
            f"{file.path} has the architecture {file.architecture}, for which transformers made no config: {error} "
            "A diffusion model is loaded with diffusers' from_single_file."
        ) from error
    settings.pop("gguf_file", None)
    if dtype is None:
        stored = {entry.format for entry in file.tensors.values() if len(entry.shape) > 1}
        dtype = FLOATS.get(min(stored - {"f32"}, default="f32")) if stored <= FLOATS.keys() else torch.float32
    undo = interception.intercept(compat.GgufQuantizer, "read_header", _take_over)
    try:
        with _loading.set_to(file):
            model, found = _model_class(config).from_pretrained(
                **where, config=config, dtype=dtype, output_loading_info=True, **settings
            )
    finally:
        undo()
    if missing := sorted(found["missing_keys"]):
        raise AccelError(f"{file.path} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    return model


def _model_class(config: Any) -> Any:
    if config.architectures:
        return getattr(transformers, config.architectures[0])
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def _take_over(original: Callable[..., Any], quantizer: Any, /, *args: Any) -> Any:
    if _loading.value is not None:
        quantizer.__class__ = _Quantizer
    return original(quantizer, *args)


class _Quantizer(compat.GgufQuantizer):
    """transformers has two loaders: a table of conversions for the architectures that are `supported`, and an older."""

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        """It needs none of the kernels that this would look for."""

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        file = _loading.value
        assert file is not None
        if self.supported:
            self.mapping = compat.gguf_conversions(file.architecture, model.config)
            self.quantized, packable, permuted = compat.gguf_plan(self.header, self.mapping)
            kept = {name: code for name, code in packable.items() if name not in permuted}
            formats = {name: (gguf.GGMLQuantizationType(code).name.lower(), False) for name, code in kept.items()}
        else:
            with torch.device("cpu"):  # the model is being made on the meta device
                self._tensors, formats = _read_all(file, model, self.dtype)
        ties = model.all_tied_weights_keys.items()
        self.packed_modules = {tied: formats[source] for tied, source in ties if source in formats} | formats
        for name, (format, is_transposed) in self.packed_modules.items():
            record, (owner, _, last) = FORMATS[format], name.rpartition(".")
            *outer, length = model.get_parameter(name).shape[:: -1 if is_transposed else 1]
            shape = (*outer, length // record.values * record.bytes)
            placeholder = torch.nn.Parameter(torch.empty(shape, dtype=torch.uint8, device="meta"), requires_grad=False)
            model.get_submodule(owner).register_parameter(last, placeholder)
            if not self.supported and name in formats and self._tensors[name].shape != shape:
                raise AccelError(f"{file.path} has a tensor for {name} whose shape does not fit its own config.")

    def get_state_dict(self, checkpoint_file: str, model: Any) -> Any:
        if self.supported:
            return super().get_state_dict(checkpoint_file, model)
        tensors, self._tensors = self._tensors, {}  # the model keeps its quantizer
        return tensors

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        for name, (format, is_transposed) in self.packed_modules.items():
            owner, _, last = name.rpartition(".")
            show_values(model.get_submodule(owner), last, format, self.dtype, is_transposed)
        return model


def _read_all(file: GgufFile, model: Any, dtype: torch.dtype) -> tuple[dict[str, Any], dict[str, tuple[str, bool]]]:
    """The state dict, and for what is packed in it, the format and whether it is transposed.

    The older loader's processors mostly move rows, which they can do to bytes. Where one cannot, it is given floats.
    """
    processor = compat.gguf_processors.get(file.architecture, compat.GgufProcessor)(config=model.config.to_dict())
    names = compat.gguf_names(model, processor)
    tensors: dict[str, torch.Tensor] = {}
    formats: dict[str, tuple[str, bool]] = {}

    def process(weights: Any, name: str) -> Any:
        return processor.process(weights, name, tensor_key_mapping=names, parsed_parameters={"tensors": tensors})

    for name, entry in file.tensors.items():
        data, before = file.read(name), set(tensors)
        is_packed = entry.format in FORMATS and data.ndim > 1
        try:
            result = process(data.numpy(), name) if is_packed else None
        except ValueError:
            is_packed, result = False, None
        if result is None:
            kind = gguf.GGMLQuantizationType[entry.format.upper()]
            result = process(
                gguf.dequantize(data.numpy(), kind) if entry.format in FORMATS else data.float().numpy(), name
            )
        is_transposed = is_packed and data.ndim == 2 and result.weights.strides[0] < result.weights.strides[1]
        if result.name in names:
            tensors[names[result.name]] = torch.from_numpy(result.weights.T if is_transposed else result.weights)
        for new in tensors.keys() - before:
            if is_packed:
                formats[new] = entry.format, is_transposed
            elif data.ndim < 3:  # experts come in two halves
                tensors[new] = tensors[new].to(dtype)
    return tensors, formats
