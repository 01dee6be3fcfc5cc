"""The Qwen family."""

from __future__ import annotations

from accelshim.adapters.weights.gguf.configs.common import (
    Config,
    decoder,
    experts,
)
from accelshim.adapters.weights.gguf.metadata import Metadata


def qwen2(keys: Metadata) -> Config:
    return decoder(keys, "qwen2")


def qwen2moe(keys: Metadata) -> Config:
    return decoder(keys, "qwen2_moe") | experts(keys, has_shared=True) | {"norm_topk_prob": False}


def qwen3(keys: Metadata) -> Config:
    return decoder(keys, "qwen3")


def qwen3moe(keys: Metadata) -> Config:
    return decoder(keys, "qwen3_moe") | experts(keys) | {"norm_topk_prob": True}


def _linear_attention(keys: Metadata, model_type: str) -> Config:
    # The blocks that predict further tokens are counted as layers, and are no part of the model.
    layers, heads = keys["block_count"] - keys.get("nextn_predict_layers", 0), keys["ssm.time_step_rank"]
    interval = keys.get("full_attention_interval", 4)
    are_linear = keys.get("attention.recurrent_layers") or [(layer + 1) % interval for layer in range(layers)]
    return decoder(keys, model_type, partial=True) | {
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention" if is_linear else "full_attention" for is_linear in are_linear[:layers]],
        "linear_conv_kernel_dim": keys["ssm.conv_kernel"],
        "linear_key_head_dim": keys["ssm.state_size"],
        "linear_num_key_heads": keys["ssm.group_count"],
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys["ssm.inner_size"] // heads,
    }


def qwen3next(keys: Metadata) -> Config:
    return _linear_attention(keys, "qwen3_next") | experts(keys, has_shared=True) | {"norm_topk_prob": True}


def qwen35(keys: Metadata) -> Config:
    config = _linear_attention(keys, "qwen3_5_text")
    config["rope_parameters"] |= {"mrope_section": keys["rope.dimension_sections"][:3], "mrope_interleaved": True}
    return config


def qwen35moe(keys: Metadata) -> Config:
    return qwen35(keys) | experts(keys, has_shared=True) | {"model_type": "qwen3_5_moe_text"}
