"""The private names of transformers. Importing this file does not import the library."""

from __future__ import annotations

import collections
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch

from accelshim._torch_private import lazy

NAMES = {
    "active_collector": "transformers.utils.output_capturing:_active_collector",
    "GenerationMixin": "transformers.generation:GenerationMixin",
    "layer_types_and_kwargs": "transformers.cache_utils:get_layer_types_and_kwargs",
}
_private = lazy(globals(), NAMES)


def _cache_class(name: str, earlier: type | None = None) -> type:
    """One that not every release has. Where it is missing, `earlier`, or a class of which nothing is an instance."""
    return getattr(importlib.import_module("transformers.cache_utils"), name, earlier) or type(name, (), {})


def _cache_name() -> str:
    parameters = inspect.signature(_private("GenerationMixin").prepare_inputs_for_generation).parameters
    return "cache" if "cache" in parameters else "past_key_values"


def _method(*names: str) -> str:
    """The one of these that `GenerationMixin` has, or else the first."""
    return next((name for name in names if hasattr(_private("GenerationMixin"), name)), names[0])


# Names whose values depend on the release. Each is worked out on first use.
_BY_RELEASE: dict[str, Callable[[], Any]] = {
    "CACHE": _cache_name,  # the name of the cache among a model's arguments and outputs
    "RUN_ENCODER": lambda: _method(
        "_prepare_text_encoder_decoder_kwargs_for_generation", "_prepare_encoder_decoder_kwargs_for_generation"
    ),
    "DummyLayer": lambda: _cache_class("DummyLayer"),
    "DynamicCompressedLayer": lambda: _cache_class("DynamicCompressedLayer"),
    "KVSharingDict": lambda: _cache_class("KVSharingDict", collections.UserDict),
}


def __getattr__(name: str) -> Any:
    return globals().setdefault(name, _BY_RELEASE[name]()) if name in _BY_RELEASE else _private(name)


# Methods of `GenerationMixin` that are wrapped.
AUTO_COMPILE_GATE = "_valid_auto_compile_criteria"
PREPARE_CACHE = "_prepare_cache_for_generation"
RUN_IMAGE_ENCODER = "_prepare_multimodal_encoder_kwargs_for_generation"  # earlier releases leave that to the model

OLD_CACHE_NAMES = ("past_key_values", "cache_params")
# Where transformers compiles `generate` by itself, with device graphs and a deferred stop check that we lack.
SELF_COMPILING_DEVICES = ("cuda", "xpu", "mps")


def call_config(model: Any, config: Any, keywords: dict[str, Any]) -> Any:
    """The complete GenerationConfig of a call of `generate`."""
    return model._prepare_generation_config(config, **keywords)[0]


def compile_on_any_device(compile_config: Any) -> None:
    compile_config._compile_all_devices = True


def uses_stock_cache(model: Any) -> bool:
    return model._supports_default_dynamic_cache()


def declares_static_shapes(model: Any) -> bool:
    """Whether transformers itself tests the class with a cache that is longer than its contents."""
    return model._can_compile_fullgraph


def attention_implementation(config: Any) -> str | None:
    return config._attn_implementation


def layer_types_and_settings(config: Any) -> tuple[list[str], list[dict[str, Any]]]:
    """The kind of each layer of the cache, and the keywords that it is made with."""
    kinds, settings = _private("layer_types_and_kwargs")(config)
    if isinstance(settings, dict):  # earlier releases give one set for all layers
        settings = [settings if "sliding" in kind or "chunked" in kind else {} for kind in kinds]
    return kinds, settings


def recurrent_count(layer: Any) -> Any:
    """The number of tokens that a recurrent layer has seen, in releases where it counts them."""
    return getattr(layer, "cumulative_length_linear", None)


def mark_initialized(layer: Any, keys: Any) -> None:
    """Set what a cache layer's `lazy_initialization` sets beside its tensors."""
    layer.device, layer.is_initialized = keys.device, True
    if _layers_keep_dtype():
        layer.dtype = keys.dtype


@functools.cache
def _layers_keep_dtype() -> bool:
    layer = _cache_class("DynamicLayer")()
    layer.lazy_initialization(*torch.empty(2, 1, 1, 1, 1, device="cpu"))
    return hasattr(layer, "dtype")


def key_heads(model: Any) -> tuple[Any, Any] | None:
    """The number and the width of the key heads, each for all layers or as a list; None if the config does not say."""
    try:
        return model._get_static_cache_init_shape()
    except Exception:  # a model without attention, or, in earlier releases, one whose layers differ
        return None
