"""Llama, and the architectures that differ from it in a setting or two."""

from __future__ import annotations

from accelshim.adapters.weights.gguf import rope
from accelshim.adapters.weights.gguf.configs.common import (
    EPSILON,
    RMS_EPSILON,
    Config,
    biases,
    decoder,
)
from accelshim.adapters.weights.gguf.metadata import Metadata


def llama(keys: Metadata) -> Config:
    """Mistral and Mixtral have this architecture too."""
    window = keys.get("attention.sliding_window") or None
    if count := keys.get("expert_count"):
        routing = {"num_local_experts": count, "num_experts_per_tok": keys["expert_used_count"]}
        return decoder(keys, "mixtral") | routing | {"sliding_window": window}
    if window:
        return decoder(keys, "mistral") | {"sliding_window": window}
    return decoder(keys, "llama") | biases(keys)


def mistral3(keys: Metadata) -> Config:
    if not (beta := keys.get("attention.temperature_scale")):
        return llama(keys)
    config = decoder(keys, "ministral3")
    length = rope.original_length(keys)
    config["rope_parameters"] |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": length}
    return config


def smollm3(keys: Metadata) -> Config:
    return decoder(keys, "smollm3") | biases(keys) | {"no_rope_layer_interval": 4}


def phi2(keys: Metadata) -> Config:
    return decoder(keys, "phi", ("layer_norm_eps", EPSILON), partial=True)


def phi3(keys: Metadata) -> Config:
    return decoder(keys, "phi3", partial=True) | {
        "original_max_position_embeddings": rope.original_length(keys),
        "sliding_window": keys.get("attention.sliding_window") or None,
    }


def lfm2(keys: Metadata) -> Config:
    config = decoder(keys, "lfm2", ("norm_eps", RMS_EPSILON))
    heads = config["num_key_value_heads"]  # for each layer; a convolution has none
    return config | {
        "num_key_value_heads": max(heads),
        "layer_types": ["full_attention" if count else "conv" for count in heads],
        "conv_L_cache": keys["shortconv.l_cache"],
        "conv_bias": keys.has("shortconv.in_proj.bias"),
        "block_auto_adjust_ff_dim": False,
    }


def minimax_m2(keys: Metadata) -> Config:
    config = decoder(keys, "minimax_m2", partial=True)
    if keys.get("expert_gating_func", 2) != 2:  # sigmoid
        raise keys.refusal("expert_gating_func")
    keys.allow("expert_feed_forward_length", config["intermediate_size"])
    return config | {"num_local_experts": keys["expert_count"], "num_experts_per_tok": keys["expert_used_count"]}


def nemotron(keys: Metadata) -> Config:
    return decoder(keys, "nemotron", ("norm_eps", EPSILON), partial=True) | biases(keys)


def stablelm(keys: Metadata) -> Config:
    keys.ignore("use_parallel_residual")  # the converter writes true when it does not know; the norms tell
    layout = {"use_qkv_bias": keys.has(".attn_q.bias"), "use_parallel_residual": not keys.has(".ffn_norm.weight")}
    return decoder(keys, "stablelm", ("layer_norm_eps", EPSILON), partial=True) | layout


def starcoder2(keys: Metadata) -> Config:
    layout = {"use_bias": keys.has(".attn_output.bias"), "sliding_window": keys.get("attention.sliding_window") or None}
    return decoder(keys, "starcoder2", ("norm_epsilon", EPSILON)) | layout


def falcon(keys: Metadata) -> Config:
    config = decoder(keys, "falcon", ("layer_norm_epsilon", EPSILON))
    del config["head_dim"]
    config |= {"num_kv_heads": config.pop("num_key_value_heads"), "ffn_hidden_size": config.pop("intermediate_size")}
    norms = 2 if keys.has(".attn_norm_2.weight") else 1
    is_new = config["num_kv_heads"] > 1 or norms == 2
    return config | {"new_decoder_architecture": is_new, "num_ln_in_parallel_attn": norms if is_new else None}
