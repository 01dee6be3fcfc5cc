"""Whether a model, a `generate` or one call with a cache is compiled by accelshim, and if it is not, why."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch
from transformers import CompileConfig

from accelshim.adapters.compat import transformers as compat
from accelshim.adapters.generate.cache.buffers import why_not_buffered
from accelshim.base.options import Options
from accelshim.dispatch import torch_state

STATIC_CACHES = ("static", "sliding_window", "hybrid_chunked")
_OWN_CONFIG = "your CompileConfig names a backend, a mode or options, so transformers compiles the step with those"
_ATTENTION_KINDS = ("full_attention", "sliding_attention", "chunked_attention", "dummy")
_RECURRENT_KINDS = ("conv", "linear_attention", "hybrid", "hybrid_sliding", "indexed_attention")
_KEPT_TENSORS = ("output_attentions", "output_hidden_states", "output_router_logits")


def why_not_model(model: Any, options: Options) -> str | None:
    place, config = model.device, model.config.get_text_config(decoder=True)
    if place.type in compat.SELF_COMPILING_DEVICES and options.target == "auto":
        return (
            f"on {place.type} it is left to transformers, which compiles it if you pass cache_implementation='static'; "
            "ours has not been measured faster there. To use ours all the same, name a target"
        )
    if not compat.uses_stock_cache(model):
        return "the model brings its own kind of cache"
    if other := set(_layer_kinds(model)).difference(_ATTENTION_KINDS, _RECURRENT_KINDS):
        return f"its {min(other)} layers keep a kind of state that is not compiled"
    if (attention := compat.attention_implementation(config)) not in ("sdpa", "eager"):
        return f"its attention is {attention}; sdpa and eager are compiled"
    if not getattr(config, "is_causal", True):
        return "its attention is not causal, so the prompt cannot be padded or split"
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and not quantizer.is_compileable and not getattr(model, "is_loaded_in_4bit", False):
        return "its quantization cannot be compiled"
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1 or place.type == "meta":
        return "it is offloaded, or spread over several devices"
    return "a compiled call would pad its cache, and nothing proves that harmless"


@torch.no_grad()  # as generate runs
def why_not_generate(model: Any, config: Any, arguments: Mapping[str, Any]) -> str | None:
    """`config` is the call's complete GenerationConfig, and `arguments` are its others, by name."""
    if config.disable_compile:
        return "disable_compile is set"
    if is_own_config(config.compile_config):
        return _OWN_CONFIG
    if arguments.get("custom_generate") is not None:
        return "custom_generate brings its own loop"
    if config.use_cache is False:
        return "use_cache is off"
    if config.cache_implementation not in (None, "dynamic", *STATIC_CACHES):
        return f"the cache is {config.cache_implementation}; a dynamic or a static one is compiled"
    ids = [arguments.get(name) for name in ("inputs", "input_ids", "inputs_embeds")]
    if (given := [part for part in ids if isinstance(part, torch.Tensor)]) and not any(part.numel() for part in given):
        return "the prompt is empty"
    cache = None if config.is_assistant else cache_among(arguments)  # an assistant's is still on loan
    if cache is not None and (reason := why_not_buffered(cache, windows(model))):
        return reason
    return why_not_outputs(model, vars(config) | dict(arguments)) or torch_state.why_eager(model, (), {})


def why_not_outputs(model: Any, keywords: Mapping[str, Any]) -> str | None:
    for name in _KEPT_TENSORS:
        if keywords.get(name) or getattr(model.config, name, False):
            return f"{name} asks for tensors that a compiled step does not keep"
    return None


def cache_among(keywords: Mapping[str, Any]) -> Any:
    caches = (keywords.get(name) for name in (compat.CACHE, *compat.OLD_CACHE_NAMES))
    return next((cache for cache in caches if cache is not None), None)


def is_recurrent(model: Any) -> bool:
    """Whether a layer keeps a state beside its keys and values, which padding would get into."""
    return not set(_layer_kinds(model)).isdisjoint(_RECURRENT_KINDS)


def has_plain_masks(model: Any) -> bool:
    """Whether its masks are the library's causal ones, and are declared to work with a cache that is not full."""
    return compat.declares_static_shapes(model) and not hasattr(model, "create_masks_for_generate")


def check_token_ids(model: Any, arguments: Mapping[str, Any]) -> None:
    """Not every device checks an index."""
    for name, reader in (("inputs", model), ("input_ids", model), ("decoder_input_ids", model.get_decoder())):
        ids = arguments.get(name)
        if isinstance(ids, torch.Tensor) and not ids.is_floating_point():
            table = getattr(reader.get_input_embeddings(), "weight", None)
            size, ids = len(table) if isinstance(table, torch.Tensor) else sys.maxsize, ids.cpu()
            placeholders = [getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
            for wrong in set(ids[(ids < 0) | (ids >= size)].tolist()).difference(placeholders):
                raise IndexError(f"The token id {wrong} is out of range: the model has the ids 0 to {size - 1}.")


def moving_rope(model: Any) -> str | None:
    """Why the model's table of frequencies cannot be part of a program."""
    parameters = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None)
    moving = _rope_types(parameters) & {"dynamic", "longrope"}
    return f"its {min(moving)} RoPE changes its frequencies as the text grows" if moving else None


def windows(model: Any) -> tuple[int, ...]:
    """Each layer's sliding window, or 0."""
    _, settings = compat.layer_types_and_settings(model.config.get_text_config(decoder=True))
    return tuple(of_layer.get("sliding_window", 0) for of_layer in settings)


def _layer_kinds(model: Any) -> list[str]:
    return compat.layer_types_and_settings(model.config.get_text_config(decoder=True))[0]


def is_own_config(config: CompileConfig | None) -> bool:
    """A bare CompileConfig only asks for compiling, and its defaults are meant for CUDA."""
    bare = CompileConfig()
    if config is None or config.backend == "accelshim":
        return False
    return (config.backend, config.mode, config.options) != (bare.backend, bare.mode, bare.options)


def _rope_types(parameters: Any) -> set[str]:
    """`parameters` are one set, or one for each kind of layer."""
    if not isinstance(parameters, dict):
        return set()
    return {parameters.get("rope_type", "default")}.union(*map(_rope_types, parameters.values()))
