"""The built-in attention kernels other than SDPA. Each takes SDPA's arguments; `attention.py` chooses among them."""

from __future__ import annotations

import os

import torch

_MINDIE_MASKED_KERNEL = "fused_attn_score"


def with_causal(mask: torch.Tensor | None, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """`mask`, also hiding the keys past each query's index."""
    earlier = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).tril()
    if mask is None:
        return earlier
    return mask & earlier if mask.dtype is torch.bool else torch.where(earlier, mask, -torch.inf)


def math(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    scale: float,
) -> torch.Tensor:
    """Matmul, softmax, matmul, in at least float32: it asks nothing unusual of a device."""
    mask = with_causal(attn_mask, query, key) if is_causal else attn_mask
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = query.to(wide) @ key.to(wide).transpose(-2, -1) * scale
    if mask is not None:
        scores = torch.where(mask, scores, -torch.inf) if mask.dtype is torch.bool else scores + mask
    weights = scores.softmax(-1)
    if mask is not None:
        weights = weights.masked_fill((scores == -torch.inf).all(-1, keepdim=True), 0.0)
    return (weights @ value.to(wide)).to(query.dtype)


def mindie(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    scale: float,
) -> torch.Tensor:
    """MindIE-SD's `attention_forward`, where a true mask entry attends."""
    from mindiesd import attention_forward

    mask = _full_mask(attn_mask, is_causal, query, key)
    if mask is None:
        return attention_forward(query, key, value, scale=scale, head_first=True)
    # Left to itself it may pick a kernel that ignores the mask, and this variable overrides even a manual choice.
    if os.environ.get("MINDIE_SD_FA_TYPE", "") not in ("", _MINDIE_MASKED_KERNEL):
        return NotImplemented
    pinned = {"opt_mode": "manual", "op_type": _MINDIE_MASKED_KERNEL}
    out = attention_forward(query, key, value, attn_mask=mask, scale=scale, head_first=True, **pinned)
    return _zero_hidden_rows(out, mask)


def torch_npu(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    scale: float,
) -> torch.Tensor:
    """torch_npu's `npu_fusion_attention`, where a true mask entry hides."""
    from torch_npu import npu_fusion_attention

    mask = _full_mask(attn_mask, is_causal, query, key)
    hidden = None if mask is None else ~mask
    heads = query.shape[1]
    out = npu_fusion_attention(query, key, value, head_num=heads, input_layout="BNSD", atten_mask=hidden, scale=scale)
    return out[0] if mask is None else _zero_hidden_rows(out[0], mask)


def _full_mask(mask: torch.Tensor | None, causal: bool, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor | None:
    """[batch, 1 or heads, queries, keys]: the vendors' kernels have no causal flag, and promise no broadcasting."""
    mask = with_causal(mask, query, key) if causal else mask
    if mask is None:
        return None
    heads = mask.shape[-3] if mask.dim() > 2 else 1
    return mask.expand(query.shape[0], heads, query.shape[2], key.shape[2]).contiguous()


def _zero_hidden_rows(out: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """SDPA gives zeros for a query that sees no key; the vendors do not say what they give."""
    return torch.where(mask.any(-1, keepdim=True), out, 0.0)
