"""The architectures that tell positions apart in other ways than by RoPE."""

from __future__ import annotations

from accelshim.adapters.weights.gguf.configs.common import (
    EPSILON,
    RMS_EPSILON,
    Config,
    basics,
)
from accelshim.adapters.weights.gguf.metadata import Metadata


def _without_rope(keys: Metadata, model_type: str) -> Config:
    heads = keys["attention.head_count"]
    keys.allow("attention.head_count_kv", heads)
    return basics(keys, model_type) | {"num_attention_heads": heads, "layer_norm_epsilon": keys[EPSILON]}


def gpt2(keys: Metadata) -> Config:
    sizes = {"n_positions": keys["context_length"], "n_inner": keys.shape("blk.0.ffn_up.weight")[0]}
    keys.ignore("feed_forward_length")  # the converter writes four times the hidden size, whatever it is
    return _without_rope(keys, "gpt2") | sizes


def bloom(keys: Metadata) -> Config:
    keys.ignore("context_length")
    keys.allow("feed_forward_length", 4 * keys["embedding_length"])
    return _without_rope(keys, "bloom")


def mamba(keys: Metadata) -> Config:
    keys.ignore("context_length", "feed_forward_length", "attention.head_count")
    return basics(keys, "mamba") | {
        "layer_norm_epsilon": keys[RMS_EPSILON],
        "conv_kernel": keys["ssm.conv_kernel"],
        "state_size": keys["ssm.state_size"],
        "time_step_rank": keys["ssm.time_step_rank"],
        "expand": keys["ssm.inner_size"] // keys["embedding_length"],
    }


def t5(keys: Metadata) -> Config:
    """UMT5 has a position bias in each layer, and T5 in its first."""
    keys.ignore("context_length")
    keys.allow("attention.value_length", keys["attention.key_length"])
    keys.allow(RMS_EPSILON, keys[EPSILON])
    return _without_rope(keys, "umt5" if keys.has("enc.blk.1.attn_rel_b.weight") else "t5") | {
        "num_decoder_layers": keys.get("decoder_block_count", keys["block_count"]),
        "d_ff": keys["feed_forward_length"],
        "d_kv": keys["attention.key_length"],
        "feed_forward_proj": "gated-gelu" if keys.has(".ffn_gate.weight") else "relu",
        "relative_attention_num_buckets": keys["attention.relative_buckets_count"],
        "decoder_start_token_id": keys.get("decoder_start_token_id"),
    }
