"""What the configs of most architectures share."""

from __future__ import annotations

from typing import Any

from accelshim.adapters.weights.gguf import rope
from accelshim.adapters.weights.gguf.metadata import Metadata

Config = dict[str, Any]
RMS_EPSILON, EPSILON = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"


def basics(keys: Metadata, model_type: str) -> Config:
    return keys.token_ids() | {
        "model_type": model_type,
        "vocab_size": keys.shape("token_embd.weight")[0],
        "tie_word_embeddings": "output.weight" not in keys.file.tensors,
        "hidden_size": keys["embedding_length"],
        "num_hidden_layers": keys["block_count"],
    }


def decoder(
    keys: Metadata, model_type: str, epsilon: tuple[str, str] = ("rms_norm_eps", RMS_EPSILON), partial: bool = False
) -> Config:
    """A stack of attention with RoPE. `epsilon` has the config's name and the key. `partial` RoPE is possible."""
    heads = keys["attention.head_count"]
    head = keys.get("attention.key_length") or keys["embedding_length"] // heads
    keys.allow("attention.value_length", head)
    keys.allow(EPSILON, keys[epsilon[1]])
    keys.allow(RMS_EPSILON, keys[epsilon[1]])
    config = basics(keys, model_type) | {
        "max_position_embeddings": keys["context_length"],
        "num_attention_heads": heads,
        "num_key_value_heads": keys.get("attention.head_count_kv", heads),
        "head_dim": head,
        epsilon[0]: keys[epsilon[1]],
        "rope_parameters": rope.parameters(keys, head, may_be_partial=partial),
    }
    width = keys.get("feed_forward_length")  # a model with experts in each layer may have none
    return config if width is None else config | {"intermediate_size": width}


def biases(keys: Metadata) -> Config:
    return {
        "attention_bias": any(keys.has(f".attn_{part}.bias") for part in ("q", "k", "v", "qkv", "output")),
        "mlp_bias": any(keys.has(f".ffn_{part}.bias") for part in ("gate", "up", "down")),
    }


def experts(keys: Metadata, *, has_shared: bool = False) -> Config:
    config = {
        "num_experts": keys["expert_count"],
        "num_experts_per_tok": keys["expert_used_count"],
        "moe_intermediate_size": keys.get("expert_feed_forward_length") or keys.shape("blk.0.ffn_down_exps.weight")[2],
    }
    if has_shared:
        width = keys.get("expert_shared_feed_forward_length") or keys.shape("blk.0.ffn_down_shexp.weight")[1]
        config["shared_expert_intermediate_size"] = width
    return config
