"""The Gemma family."""

from __future__ import annotations

from statistics import NormalDist

from accelshim.adapters.weights.gguf.configs.common import (
    Config,
    decoder,
    experts,
)
from accelshim.adapters.weights.gguf.metadata import Metadata


def gemma(keys: Metadata, model_type: str = "gemma") -> Config:
    return decoder(keys, model_type) | keys.token_ids("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>")


def _windows(keys: Metadata, config: Config, period: int, window: int | None = None) -> Config:
    """Unless the file says otherwise, each `period`-th layer sees all tokens, and the others a window."""
    window = keys.get("attention.sliding_window", window)
    slides = keys.get("attention.sliding_window_pattern", period)
    if isinstance(slides, int):
        slides = [not slides or (layer + 1) % slides for layer in range(config["num_hidden_layers"])]
    types = ["sliding_attention" if window and it_slides else "full_attention" for it_slides in slides]
    return {"layer_types": types, "sliding_window": window or config["max_position_embeddings"]}


def _attention_scale(keys: Metadata, config: Config, layers_at_27b: int) -> Config:
    """No converter writes the scale. The 27B models have another, and llama.cpp knows them by their depth."""
    is_27b = config["num_hidden_layers"] == layers_at_27b
    return {
        "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
        if is_27b
        else config["head_dim"]
    }


def gemma2(keys: Metadata) -> Config:
    config = gemma(keys, "gemma2")
    keys.allow("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    config["attn_logit_softcapping"] = keys.get("attn_logit_softcapping", 50.0)
    config["final_logit_softcapping"] = keys.get("final_logit_softcapping", 30.0)
    return config | _windows(keys, config, 2, 4096) | _attention_scale(keys, config, 46)


def _later_gemma(keys: Metadata, model_type: str, period: int, softcap: float | None = None) -> Config:
    """The layers with a window have a RoPE of their own, which is never scaled."""
    config = gemma(keys, model_type)
    sliding = {"rope_type": "default", "rope_theta": float(keys.get("rope.freq_base_swa", 10000.0))}
    config["rope_parameters"] = {"sliding_attention": sliding, "full_attention": config["rope_parameters"]}
    config["final_logit_softcapping"] = keys.get("final_logit_softcapping", softcap) or None
    return config | _windows(keys, config, period)


def gemma3(keys: Metadata) -> Config:
    config = _later_gemma(keys, "gemma3_text", 6)
    return config | _attention_scale(keys, config, 62)


def _per_layer_inputs(keys: Metadata) -> Config:
    width = keys.get("embedding_length_per_layer_input", 0)
    return {
        "hidden_size_per_layer_input": width,
        "vocab_size_per_layer_input": keys.shape("per_layer_token_embd.weight" if width else "token_embd.weight")[0],
        "num_kv_shared_layers": int(keys.get("attention.shared_kv_layers", 0)),
    }


def gemma3n(keys: Metadata) -> Config:
    return (_later_gemma(keys, "gemma3n_text", 5, 30.0) | _per_layer_inputs(keys)) | {
        "altup_active_idx": keys["altup.active_idx"],
        "altup_num_inputs": keys["altup.num_inputs"],
        "laurel_rank": keys.shape("blk.0.laurel_l.weight")[0],
        "activation_sparsity_pattern": [round(NormalDist().cdf(cut), 6) for cut in keys["activation_sparsity_scale"]],
    }


def gemma4(keys: Metadata) -> Config:
    config = _later_gemma(keys, "gemma4_text", 6) | _per_layer_inputs(keys)
    types, head = config["layer_types"], keys["attention.key_length_swa"]
    keys.allow("attention.value_length_swa", head)
    keys.allow("rope.dimension_count_swa", head)
    full = types.index("full_attention")
    config |= {"global_head_dim": config["head_dim"], "head_dim": head}
    config["attention_k_eq_v"] = f"blk.{full}.attn_v.weight" not in keys.file.tensors
    # Where the keys differ by layer in any other way, the shapes of the weights will not fit.
    if isinstance(heads := config["num_key_value_heads"], list):
        config |= {"num_key_value_heads": heads[0], "num_global_key_value_heads": heads[full]}
    if isinstance(widths := config["intermediate_size"], list):
        config |= {"intermediate_size": widths[0], "use_double_wide_mlp": widths[-1] != widths[0]}
    if keys.get("expert_count"):
        config |= experts(keys) | {"enable_moe_block": True}
        config["top_k_experts"] = config.pop("num_experts_per_tok")
    return config
