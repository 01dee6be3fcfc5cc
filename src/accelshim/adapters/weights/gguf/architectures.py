"""The architectures that `load_gguf` knows, under llama.cpp's names."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from accelshim.adapters.weights.gguf import layouts
from accelshim.adapters.weights.gguf.configs import gemma, llama, qwen, without_rope
from accelshim.adapters.weights.gguf.configs.common import Config
from accelshim.adapters.weights.gguf.file import Weight
from accelshim.adapters.weights.gguf.metadata import Metadata


class Architecture(NamedTuple):
    """`ignored` are keys that change nothing for text. With `has_optional_biases`, a bias that is absent is zero."""

    config: Callable[[Metadata], Config]
    layout: Callable[[str, Weight, Any], Weight] = layouts.unchanged
    ignored: tuple[str, ...] = ()
    has_optional_biases: bool = False


_FOR_IMAGES = ("rope.dimension_sections", "n_deepstack_layers")  # a text token has one position on all three axes

ARCHITECTURES = {
    "llama": Architecture(llama.llama, layouts.rope_in_halves, has_optional_biases=True),
    "mistral3": Architecture(llama.mistral3, layouts.rope_in_halves, has_optional_biases=True),
    "smollm3": Architecture(llama.smollm3, layouts.rope_in_halves),
    "qwen2": Architecture(qwen.qwen2, has_optional_biases=True),
    "qwen2vl": Architecture(qwen.qwen2, ignored=_FOR_IMAGES),
    "qwen2moe": Architecture(qwen.qwen2moe),
    "qwen3": Architecture(qwen.qwen3),
    "qwen3vl": Architecture(qwen.qwen3, ignored=_FOR_IMAGES),
    "qwen3moe": Architecture(qwen.qwen3moe),
    "qwen3vlmoe": Architecture(qwen.qwen3moe, ignored=_FOR_IMAGES),
    "qwen3next": Architecture(qwen.qwen3next, layouts.qwen3next),
    "qwen35": Architecture(qwen.qwen35, layouts.qwen35),
    "qwen35moe": Architecture(qwen.qwen35moe, layouts.qwen35),
    "gemma": Architecture(gemma.gemma, layouts.norms_around_zero),
    "gemma2": Architecture(gemma.gemma2, layouts.norms_around_zero),
    "gemma3": Architecture(gemma.gemma3, layouts.norms_around_zero),
    "gemma3n": Architecture(gemma.gemma3n),
    "gemma4": Architecture(gemma.gemma4),
    "phi2": Architecture(llama.phi2),
    "phi3": Architecture(llama.phi3),
    "lfm2": Architecture(llama.lfm2),
    "minimax-m2": Architecture(llama.minimax_m2),
    "nemotron": Architecture(llama.nemotron, layouts.norms_around_zero),
    "stablelm": Architecture(llama.stablelm),
    "starcoder2": Architecture(llama.starcoder2),
    "falcon": Architecture(llama.falcon, layouts.qkv_by_head),
    "bloom": Architecture(without_rope.bloom, layouts.qkv_by_head),
    "gpt2": Architecture(without_rope.gpt2, layouts.conv1d_as_linear),
    "mamba": Architecture(without_rope.mamba, layouts.log_of_decay),
    "t5": Architecture(without_rope.t5),
    "t5encoder": Architecture(without_rope.t5),
}
