"""Undoing the converter's changes to a weight. Each function takes the model's name for it, the weight and the config.

A block of a quantized format lies within one row. So rows can move while they are packed, and columns cannot.
"""

from __future__ import annotations

from typing import Any

import torch

from accelshim.adapters.weights.gguf.file import Weight
from accelshim.compiler.program.formats import FORMATS


def unchanged(name: str, weight: Weight, config: Any) -> Weight:
    return weight


def rope_in_halves(name: str, weight: Weight, config: Any) -> Weight:
    """llama.cpp's RoPE pairs neighbours in a head of queries or keys, and transformers' pairs its two halves."""
    if ".q_proj." not in name and ".k_proj." not in name:
        return weight
    return weight.holding(weight.data.unflatten(0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2))


def norms_around_zero(name: str, weight: Weight, config: Any) -> Weight:
    """These models multiply by one plus a norm's weight, and the file holds the sum."""
    is_shifted = name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")
    return Weight(weight.values() - 1, "f32") if is_shifted else weight


def log_of_decay(name: str, weight: Weight, config: Any) -> Weight:
    """The file holds -exp(A_log)."""
    return Weight(torch.log(-weight.values()), "f32") if name.endswith(".A_log") else weight


def conv1d_as_linear(name: str, weight: Weight, config: Any) -> Weight:
    """GPT-2's layers hold their weights transposed."""
    if not name.endswith((".c_attn.weight", ".c_proj.weight", ".c_fc.weight")):
        return weight
    return Weight(weight.data, weight.format, True) if weight.format in FORMATS else weight.holding(weight.data.T)


def qkv_by_head(name: str, weight: Weight, config: Any) -> Weight:
    """The file has all queries, all keys and then all values. Falcon and Bloom have them together for each key head."""
    if ".query_key_value." not in name:
        return weight
    keys = (len(weight.data) - config.hidden_size) // 2
    return _by_group(weight, (config.hidden_size, keys, keys), keys * config.num_attention_heads // config.hidden_size)


def _by_group(weight: Weight, sizes: tuple[int, ...], groups: int) -> Weight:
    """The rows are parts of these sizes. Gives the first group's share of each part, then the second's, and so on."""
    shares = [part.unflatten(0, (groups, -1)) for part in weight.data.split(list(sizes))]
    return weight.holding(torch.cat(shares, 1).flatten(0, 1))


def qwen3next(name: str, weight: Weight, config: Any) -> Weight:
    if name.endswith(".in_proj_qkvz.weight"):
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        values = config.linear_num_value_heads * config.linear_value_head_dim
        return _by_group(weight, (keys, keys, values, values), config.linear_num_key_heads)
    return log_of_decay(name, norms_around_zero(name, weight, config), config)


def qwen35(name: str, weight: Weight, config: Any) -> Weight:
    """In linear attention, the file has each key head's first value head, then each one's second, and so on."""
    weight = log_of_decay(name, norms_around_zero(name, weight, config), config)
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    if ".linear_attn." not in name or ".norm." in name or key_heads == value_heads:
        return weight

    def by_key_head(data: torch.Tensor, dim: int) -> torch.Tensor:
        heads = data.unflatten(dim, (value_heads // key_heads, key_heads, -1))
        return heads.transpose(dim, dim + 1).flatten(dim, dim + 2)

    if ".out_proj." in name:
        if weight.format in FORMATS and config.linear_value_head_dim % FORMATS[weight.format].values:
            weight = Weight(weight.values(), "f32")  # a block would span two heads
        return weight.holding(by_key_head(weight.data, 1))
    start = 2 * key_heads * config.linear_key_head_dim if ".in_proj_qkv." in name or ".conv1d." in name else 0
    return weight.holding(torch.cat([weight.data[:start], by_key_head(weight.data[start:], 0)]))
