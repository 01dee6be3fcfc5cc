"""A stand-in for llama.cpp's converter: the keys and tensors that it writes for a transformers model.

It shares no code with `load_gguf`. `make gguf-check` shows that llama.cpp reads its files as the model that they were.
"""

from __future__ import annotations

import math
from typing import Any

import gguf
import torch
from torch import Tensor

ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "ministral3": "mistral3", "phi": "phi2", "umt5": "t5"}
ARCHITECTURES |= {"minimax_m2": "minimax-m2"}
_KEYS = {  # each key, and the names under which configs hold its value
    "context_length": ("max_position_embeddings",),
    "embedding_length": ("hidden_size",),
    "feed_forward_length": ("d_ff", "ffn_hidden_size", "intermediate_size"),
    "block_count": ("num_hidden_layers",),
    "attention.head_count": ("num_attention_heads",),
    "attention.head_count_kv": ("num_key_value_heads",),
    "attention.key_length": ("head_dim",),
    "attention.value_length": ("head_dim",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps",),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon", "norm_epsilon", "norm_eps"),
    "attention.shared_kv_layers": ("num_kv_shared_layers",),
    "attention.relative_buckets_count": ("relative_attention_num_buckets",),
    "vocab_size": ("vocab_size",),
    "expert_count": ("num_local_experts", "num_experts"),
    "expert_used_count": ("num_experts_per_tok", "top_k_experts"),
    "expert_feed_forward_length": ("moe_intermediate_size",),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "embedding_length_per_layer_input": ("hidden_size_per_layer_input",),
    "altup.active_idx": ("altup_active_idx",),
    "altup.num_inputs": ("altup_num_inputs",),
    "shortconv.l_cache": ("conv_L_cache",),
    "ssm.conv_kernel": ("linear_conv_kernel_dim", "conv_kernel"),
    "ssm.state_size": ("linear_key_head_dim", "state_size"),
    "ssm.group_count": ("linear_num_key_heads",),
    "ssm.time_step_rank": ("linear_num_value_heads", "time_step_rank"),
    "decoder_block_count": ("num_decoder_layers",),
    "decoder_start_token_id": ("decoder_start_token_id",),
}
_RMS_EPSILON, _EPSILON = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"


def architecture_of(model: Any) -> str:
    kind = model.config.model_type
    return ARCHITECTURES.get(kind) or kind.removesuffix("_text").replace("_", "")


def convert(model: Any, architecture: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The keys, without the architecture's prefix, and the tensors."""
    config = model.config
    settings = config.to_dict()
    settings |= {alias: settings[name] for alias, name in config.attribute_map.items() if name in settings}
    keys = {}
    for key, names in _KEYS.items():
        if values := [settings[name] for name in names if settings.get(name) is not None]:
            keys[key] = values[0]
    keys.setdefault("context_length", 2048)
    keys.setdefault("feed_forward_length", 4 * config.hidden_size)
    tensors = _tensors(model, architecture, keys)
    _add_particulars(config, architecture, keys, tensors)
    if settings.get("rope_parameters"):
        _add_rope(model, architecture, keys, tensors)
    return keys, tensors


def _add_particulars(config: Any, architecture: str, keys: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    types = getattr(config, "layer_types", None) or []
    if architecture in ("gemma2", "gemma3", "gemma3n", "gemma4", "phi3"):
        keys["attention.sliding_window"] = config.sliding_window or 0
    if architecture in ("gemma3n", "gemma4"):
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in types]
    if architecture in ("lfm2", "mamba"):
        keys[_RMS_EPSILON] = keys.pop(_EPSILON)
    match architecture:
        case "gemma3n":
            shares = torch.tensor(config.activation_sparsity_pattern, dtype=torch.float32)
            keys["activation_sparsity_scale"] = torch.special.ndtri(shares).tolist()
            for layer in range(len(types)):  # a checkpoint has these in the layers that share keys too
                for name in ("attn_k", "attn_v", "attn_k_norm"):
                    tensors.setdefault(f"blk.{layer}.{name}.weight", tensors[f"blk.0.{name}.weight"])
        case "gemma4":
            layers = [config.per_layer_config[layer] for layer in range(len(types))]
            for name in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
                keys |= {name: layers[-1].head_dim, f"{name}_swa": layers[0].head_dim}
            keys["attention.head_count_kv"] = [layer.num_key_value_heads for layer in layers]
            keys["feed_forward_length"] = [len(tensors[f"blk.{layer}.ffn_up.weight"]) for layer in range(len(types))]
        case "qwen3next" | "qwen35" | "qwen35moe":
            keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
            keys["full_attention_interval"] = types.index("full_attention") + 1
        case "lfm2":
            keys["attention.head_count_kv"] = [config.num_key_value_heads * (kind != "conv") for kind in types]
        case "mamba":
            keys |= {"ssm.inner_size": config.intermediate_size, "feed_forward_length": 0, "attention.head_count": 0}
        case "minimax-m2":
            keys |= {"expert_feed_forward_length": config.intermediate_size, "expert_gating_func": 2}
        case "falcon":
            is_grouped = config.new_decoder_architecture
            keys |= {
                "attention.head_count_kv": config.num_kv_heads if is_grouped else 1,
                "tensor_data_layout": "jploski",
            }
        case "stablelm":
            keys["use_parallel_residual"] = config.use_parallel_residual
        case "t5" | "t5encoder":
            keys |= {_RMS_EPSILON: keys[_EPSILON], "attention.key_length": config.d_kv}
            keys["attention.value_length"] = config.d_kv


def _add_rope(model: Any, architecture: str, keys: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    rope = model.config.rope_parameters
    if "full_attention" in rope:
        keys["rope.freq_base_swa"], rope = rope["sliding_attention"]["rope_theta"], rope["full_attention"]
    head, kind = keys.get("attention.key_length") or _head(model.config), rope["rope_type"]
    share, length = rope.get("partial_rotary_factor", 1), rope.get("original_max_position_embeddings")
    keys["rope.freq_base"] = float(rope["rope_theta"])
    keys.setdefault("rope.dimension_count", int(head * share))
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = length
    for name, key in {
        "beta_fast": "rope.scaling.yarn_beta_fast",
        "beta_slow": "rope.scaling.yarn_beta_slow",
        "attention_factor": "rope.scaling.yarn_attn_factor",
        "attn_factor": "rope.scaling.yarn_attn_factor",
        "mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        "llama_4_scaling_beta": "attention.temperature_scale",
    }.items():
        if name in rope:
            keys[key] = float(rope[name])
    if "mrope_section" in rope:
        keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if kind == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(0, head, 2) / head)
        tensors["rope_freqs.weight"] = unscaled / model.model.rotary_emb.inv_freq.float()
    elif kind == "proportional":
        tensors["rope_freqs.weight"] = torch.where(torch.arange(head // 2) < int(head * share / 2), 1.0, 1e30)
    elif kind == "longrope":
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(keys["context_length"] / length, length))
        tensors |= {f"rope_factors_{end}.weight": torch.tensor(rope[f"{end}_factor"]) for end in ("long", "short")}


def _head(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _tensors(model: Any, architecture: str, keys: dict[str, Any]) -> dict[str, Tensor]:
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table, tensors, seen = gguf.get_tensor_name_map(code, 100), {}, set()
    for name, weight in model.state_dict().items():
        if weight.data_ptr() in seen:  # it is tied
            continue
        seen.add(weight.data_ptr())
        weight, block = _changed(name, weight, model.config, architecture), "blk." + [*name.split("."), ""][2]
        if name.endswith("experts.gate_up_proj") and architecture != "gemma4":
            tensors[f"{block}.ffn_gate_exps.weight"], tensors[f"{block}.ffn_up_exps.weight"] = weight.chunk(2, 1)
        elif name.endswith("in_proj_qkvz.weight"):
            groups, key = keys["ssm.group_count"], keys["ssm.state_size"]
            value = len(weight) // groups // 2 - key
            *qkv, z = (x.flatten(0, 1) for x in weight.unflatten(0, (groups, -1)).split([key, key, value, value], 1))
            tensors[f"{block}.attn_qkv.weight"], tensors[f"{block}.attn_gate.weight"] = torch.cat(qkv), z
        elif "altup_" in name and "projections." in name:
            stack = table.get_name(name.rsplit(".", 2)[0]) + ".weight"
            tensors[stack] = torch.cat([tensors.get(stack, weight[None][:0]), weight[None]])
        else:
            tensors[_name(name, block, table)] = weight
    return tensors


def _name(name: str, block: str, table: Any) -> str:
    if name.endswith("router.scale"):
        return f"{block}.ffn_gate_inp.scale"
    if name.endswith("per_expert_scale"):
        return f"{block}.ffn_down_exps.scale"
    if name.endswith("e_score_correction_bias"):
        return f"{block}.exp_probs_b.bias"
    name = name.replace(".dt_bias", ".dt_proj.bias")
    name += ".weight" * name.endswith(("_proj", "_scalar", "_scale"))
    endings = (".weight", ".bias")
    return table.get_name(name, endings) or table.get_name(name.removeprefix("transformer."), endings) or name


def _changed(name: str, weight: Tensor, config: Any, architecture: str) -> Tensor:
    if architecture in ("llama", "mistral3", "smollm3") and (".q_proj." in name or ".k_proj." in name):
        # Its RoPE pairs neighbours, where transformers' pairs halves.
        return weight.unflatten(0, (-1, 2, _head(config) // 2)).transpose(1, 2).flatten(0, 2)
    if architecture in ("gemma", "gemma2", "gemma3", "nemotron", "qwen3next", "qwen35", "qwen35moe"):
        weight = weight + (name.endswith("norm.weight") and "linear_attn" not in name)
    if architecture == "gpt2" and ".h." in name and weight.ndim == 2:
        return weight.T
    if "query_key_value" in name:
        head = _head(config)
        key_heads = (len(weight) // head - config.num_attention_heads) // 2
        grouped = weight.unflatten(0, (key_heads, -1, head))
        return torch.cat([part.flatten(0, 2) for part in (grouped[:, :-2], grouped[:, -2:-1], grouped[:, -1:])])
    if name.endswith("A_log"):
        weight = -weight.exp()
    if name.endswith(("conv1d.weight", "conv.conv.weight", "shared_expert_gate.weight")):
        weight = weight.squeeze()
    if architecture.startswith("qwen35") and ".linear_attn." in name and ".norm." not in name:
        dim, heads = int("out_proj" in name), config.linear_num_value_heads
        is_fused = "in_proj_qkv" in name or "conv1d" in name
        count = heads * config.linear_value_head_dim if is_fused else weight.shape[dim]
        order, start = torch.arange(weight.shape[dim]), weight.shape[dim] - count
        tiled = order[start:].view(config.linear_num_key_heads, -1, count // heads).transpose(0, 1).flatten()
        return weight.index_select(dim, torch.cat([order[:start], tiled]))
    return weight
