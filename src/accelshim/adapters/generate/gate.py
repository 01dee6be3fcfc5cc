"""Whether a call of `generate` is compiled by accelshim, and if it is not, why."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from transformers import CompileConfig
from transformers.cache_utils import (
    DummyLayer,
    StaticCache,
    StaticLayer,
    StaticSlidingWindowLayer,
    get_layer_types_and_kwargs,
)
from transformers.generation import GenerationMode

from accelshim.adapters.generate.buffers import self_attention
from accelshim.compiler.capture import ambient

OWN_CONFIG = "your CompileConfig names a backend, a mode or options, so transformers compiles the step with those"

_STATIC = ("static", "sliding_window", "hybrid_chunked")
_LAYER_KINDS = ("full_attention", "sliding_attention", "chunked_attention", "dummy")
_LAYER_CLASSES = (StaticLayer, StaticSlidingWindowLayer, DummyLayer)


@torch.no_grad()  # as generate runs
def why_not(model: Any, config: Any, arguments: Mapping[str, Any]) -> str | None:
    """`config` is the call's complete GenerationConfig, and `arguments` are its others, by name.

    No device is ruled out: its record only decides which target compiles, and where the loop keeps its tensors.
    """
    return (
        _about_the_call(model, config, arguments)
        or _about_the_cache(model, config, arguments.get("cache"))
        or (OWN_CONFIG if _is_own(config.compile_config) else None)
        or _about_the_model(model)
        or ambient.why_eager(model, (), {})
    )


def windows(model: Any) -> tuple[int | None, ...]:
    """Each layer's sliding window: 0 if it sees every token, and None if it keeps no cache."""
    kinds, settings = get_layer_types_and_kwargs(model.config.get_text_config(decoder=True))
    return tuple(
        None if kind == "dummy" else of_layer.get("sliding_window", 0)
        for kind, of_layer in zip(kinds, settings, strict=True)
    )


def _about_the_call(model: Any, config: Any, arguments: Mapping[str, Any]) -> str | None:
    if config.disable_compile:
        return "disable_compile is set"
    if arguments.get("custom_generate") is not None:
        return "custom_generate brings its own loop"
    mode = config.get_generation_mode(arguments.get("assistant_model"))
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE) or config.is_assistant:
        name = "assisted generation" if config.is_assistant else mode.value.replace("_", " ")
        return f"{name} is not compiled; greedy search and sampling are"
    for name in ("output_attentions", "output_hidden_states"):
        if getattr(config, name) or getattr(model.config, name, False):
            return f"{name} asks for tensors that a compiled step does not keep"
    return None


def _about_the_cache(model: Any, config: Any, cache: Any) -> str | None:
    if config.use_cache is False:
        return "use_cache is off"
    if cache is None:
        if config.cache_implementation not in _STATIC:
            return f"the cache is {config.cache_implementation or 'dynamic'}; pass cache_implementation='static'"
        return None if model._supports_default_dynamic_cache() else "the model brings its own kind of cache"
    own, cross = self_attention(cache), getattr(cache, "cross_attention_cache", None)
    for part in (own, cross) if model.config.is_encoder_decoder else (cache,):
        if type(part) is not StaticCache or part.offloading:
            return f"the cache is a {type(part).__name__}; a StaticCache without offloading is compiled"
    if any(type(layer) not in _LAYER_CLASSES for layer in own.layers):
        return "the cache has layers other than static keys and values"
    return None


def _about_the_model(model: Any) -> str | None:
    config = model.config.get_text_config(decoder=True)
    if other := set(get_layer_types_and_kwargs(config)[0]).difference(_LAYER_KINDS):
        return f"its {min(other)} layers keep a state other than keys and values"
    if config._attn_implementation not in ("sdpa", "eager"):
        return f"its attention is {config._attn_implementation}; sdpa and eager are compiled"
    if hasattr(model, "create_masks_for_generate") or not getattr(config, "is_causal", True):
        return "its tokens may see later ones, so the prompt cannot be padded or split"
    if moving := _rope_types(getattr(config, "rope_parameters", None)) & {"dynamic", "longrope"}:
        return f"its {min(moving)} RoPE changes the model's frequencies as the text grows"
    if (quantizer := getattr(model, "hf_quantizer", None)) is not None and not quantizer.is_compileable:
        return "its quantization cannot be compiled"
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1 or model.device == torch.device("meta"):
        return "it is offloaded, or spread over several devices"
    return None


def _is_own(config: CompileConfig | None) -> bool:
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
