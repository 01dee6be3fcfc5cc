"""Whether a call of `generate` is compiled by accelshim, and if it is not, why."""

from __future__ import annotations

import copy
import sys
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
from accelshim.dispatch import torch_state

_OWN_CONFIG = "your CompileConfig names a backend, a mode or options, so transformers compiles the step with those"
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
        or _about_the_cache(model, config, arguments.get("cache", arguments.get("past_key_values")))
        or (_OWN_CONFIG if _is_own(config.compile_config) else None)
        or _about_the_model(model)
        or torch_state.why_eager(model, (), {})
    )


def leave_to_transformers(config: Any) -> None:
    """For a call that got a no: open transformers' own gate for a user's own CompileConfig, and else close it."""
    if _is_own(config.compile_config):
        config.compile_config = copy.copy(config.compile_config)
        config.compile_config._compile_all_devices = True
    else:
        config.disable_compile = True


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
    ids = [arguments.get(name) for name in ("inputs", "input_ids", "inputs_embeds")]
    if (given := [part for part in ids if isinstance(part, torch.Tensor)]) and not any(part.numel() for part in given):
        return "the prompt is empty"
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
    own = self_attention(cache)
    for part in (own, getattr(cache, "cross_attention_cache", cache)) if model.config.is_encoder_decoder else (cache,):
        if type(part) is not StaticCache or part.offloading:
            return f"the cache is a {type(part).__name__}; a StaticCache without offloading is compiled"
    if any(type(layer) not in _LAYER_CLASSES for layer in own.layers):
        return "the cache has layers other than static keys and values"
    return None


def _about_the_model(model: Any) -> str | None:
    config = model.config.get_text_config(decoder=True)
    if other := set(get_layer_types_and_kwargs(config)[0]).difference(_LAYER_KINDS):
        return f"its {min(other)} layers keep a state other than keys and values"
    if not model._can_compile_fullgraph:
        return f"{type(model).__name__} does not declare that it can be compiled with a static cache"
    if config._attn_implementation not in ("sdpa", "eager"):
        return f"its attention is {config._attn_implementation}; sdpa and eager are compiled"
    if hasattr(model, "create_masks_for_generate") or not getattr(config, "is_causal", True):
        return "it has masks of its own, under which the prompt cannot safely be padded or split"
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
