"""The private names of transformers. Importing this file does not import the library."""

from __future__ import annotations

from typing import Any

from accelshim._torch_private import lazy

NAMES = {
    "active_collector": "transformers.utils.output_capturing:_active_collector",
    "DummyLayer": "transformers.cache_utils:DummyLayer",
    "GgufProcessor": "transformers.modeling_gguf_pytorch_utils:TensorProcessor",
    "GgufQuantizer": "transformers.quantizers.quantizer_gguf:GgufHfQuantizer",
    "gguf_conversions": "transformers.integrations.gguf.utils:get_gguf_conversion_mapping",
    "gguf_names": "transformers.modeling_gguf_pytorch_utils:get_gguf_hf_weights_map",
    "gguf_plan": "transformers.integrations.gguf.utils:get_gguf_plan",
    "gguf_processors": "transformers.modeling_gguf_pytorch_utils:TENSOR_PROCESSORS",
    "KVSharingDict": "transformers.cache_utils:KVSharingDict",
    "layer_types_and_settings": "transformers.cache_utils:get_layer_types_and_kwargs",
}
__getattr__ = lazy(globals(), NAMES)

# Methods of `GenerationMixin` that are wrapped.
AUTO_COMPILE_GATE = "_valid_auto_compile_criteria"
PREPARE_CACHE = "_prepare_cache_for_generation"
RUN_ENCODER = "_prepare_text_encoder_decoder_kwargs_for_generation"
RUN_IMAGE_ENCODER = "_prepare_multimodal_encoder_kwargs_for_generation"

CACHE = "cache"  # the name of the cache among a model's arguments and outputs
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


def key_heads(model: Any) -> tuple[Any, Any] | None:
    """The number and the width of the key heads, each for all layers or as a list; None if the config does not say."""
    try:
        return model._get_static_cache_init_shape()
    except (AttributeError, TypeError):  # a model without attention
        return None
