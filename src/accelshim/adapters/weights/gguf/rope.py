"""A config's `rope_parameters`, from the keys `rope.*` and the tensors that hold a divisor for each frequency."""

from __future__ import annotations

import math
from typing import Any

import torch

from accelshim.adapters.weights.gguf.metadata import Metadata
from accelshim.base.errors import AccelError

_LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_NOT_ROTATED = 1e20  # the converter divides a frequency by 1e30 to turn it off


def parameters(keys: Metadata, head: int, *, may_be_partial: bool = False) -> dict[str, Any]:
    """`head` is the size of a head. With `may_be_partial`, the model can rotate just the first part of it."""
    rotated = keys.get("rope.dimension_count", head) if may_be_partial else head
    keys.allow("rope.dimension_count", rotated)
    theta = float(keys.get("rope.freq_base", 10000.0))
    by_keys, by_tensors = _scaling_in_keys(keys), _scaling_in_tensors(keys, theta, rotated)
    if by_keys and by_tensors:
        raise keys.refusal("rope.scaling.factor")
    found: dict[str, Any] = {"rope_type": "default", "rope_theta": theta} | by_keys | by_tensors
    if may_be_partial:
        if "partial_rotary_factor" in found:
            raise AccelError(f"{keys.file.path} turns off frequencies in rope_freqs.weight, which this model cannot.")
        found["partial_rotary_factor"] = _share(rotated, head)
    return found


def original_length(keys: Metadata) -> int:
    """The context length before any scaling."""
    return keys.get("rope.scaling.original_context_length") or keys["context_length"]


def _share(part: int, whole: int) -> float:
    """transformers multiplies it by `whole` and rounds down, which must give `part` again."""
    share = part / whole
    return share if int(whole * share) == part else math.nextafter(share, 1)


def _scaling_in_keys(keys: Metadata) -> dict[str, Any]:
    kind, length = keys.get("rope.scaling.type", "linear"), original_length(keys)
    if kind not in ("none", "linear", "yarn") and not (kind == "longrope" and keys.has("rope_factors_long.weight")):
        raise keys.refusal("rope.scaling.type")
    factor = float(keys.get("rope.scaling.factor") or keys.get("rope.scale_linear") or 1.0)
    if kind == "linear" and factor != 1:
        return {"rope_type": "linear", "factor": factor}
    if kind != "yarn":
        return {}
    found: dict[str, Any] = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": length}
    for name in ("beta_fast", "beta_slow"):
        if (beta := keys.get(f"rope.scaling.yarn_{name}")) is not None:
            found[name] = beta
    usual = scale = _yarn_scale(factor, 1.0)
    if multiplier := keys.get("rope.scaling.yarn_log_multiplier"):
        scale /= _yarn_scale(factor, multiplier)
    # The converter writes this key for transformers' `attention_factor`, which is the scale. It also writes it for the
    # `attn_factor` with which a config cancels the usual scale in vLLM. transformers and llama.cpp ignore that one.
    if (given := keys.get("rope.scaling.yarn_attn_factor")) and not math.isclose(given * usual, 1, rel_tol=1e-5):
        scale = given
    return found | {"attention_factor": scale * keys.get("rope.scaling.attn_factor", 1.0)}


def _yarn_scale(factor: float, multiplier: float) -> float:
    return 1 + 0.1 * multiplier * math.log(max(factor, 1))


def _scaling_in_tensors(keys: Metadata, theta: float, rotated: int) -> dict[str, Any]:
    def divisors(name: str) -> torch.Tensor | None:
        if (values := keys.tensor(name)) is not None and values.shape != (rotated // 2,):
            raise AccelError(f"{keys.file.path} has {values.numel()} values in {name}, for {rotated // 2} frequencies.")
        return values

    if (fixed := divisors("rope_freqs.weight")) is not None:
        return _named_scaling(fixed, theta) or _longrope(keys, fixed, fixed)
    if (long := divisors("rope_factors_long.weight")) is None:
        return {}
    if (short := divisors("rope_factors_short.weight")) is None:
        raise AccelError(f"{keys.file.path} lacks the tensor rope_factors_short.weight.")
    return _longrope(keys, short, long)


def _named_scaling(divisors: torch.Tensor, theta: float) -> dict[str, Any] | None:
    """Gemma 4's or Llama 3's, if that gives these divisors."""
    count, kept = len(divisors), int((divisors == 1).sum())
    if kept < count and bool((divisors[kept:] > _NOT_ROTATED).all()):
        return {"rope_type": "proportional", "partial_rotary_factor": _share(kept, count)}
    # Llama 3 divides a frequency by `factor` if it turns less than once in the original context, and leaves it alone
    # if it turns more than four times.
    factor = float(f"{float(divisors.max()):.5g}")
    turns = _LLAMA3["original_max_position_embeddings"] * theta ** -(torch.arange(count) / count) / (2 * math.pi)
    left_alone = ((turns - 1) / 3).clamp(0, 1)
    if torch.allclose(1 / divisors, left_alone + (1 - left_alone) / factor, rtol=1e-5, atol=0):
        return {"rope_type": "llama3", "factor": factor, **_LLAMA3}
    return None


def _longrope(keys: Metadata, short: torch.Tensor, long: torch.Tensor) -> dict[str, Any]:
    """The type that takes any divisors: one set up to the original length, and another beyond it."""
    length = original_length(keys)
    return {
        "rope_type": "longrope",
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "original_max_position_embeddings": length,
        "factor": max(1.0, keys["context_length"] / length),
        "attention_factor": keys.get("rope.scaling.attn_factor", 1.0),
    }
