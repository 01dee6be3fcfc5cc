"""The built-in attention kernels other than SDPA. Each takes SDPA's arguments; `attention.py` chooses among them."""

from __future__ import annotations

import os
import warnings

import torch

from accelshim.base.errors import AccelWarning

# Left to choose, MindIE may take a kernel that ignores the mask and casts bfloat16 to float16. This one does neither.
_MINDIE_KERNEL = "fused_attn_score"
_mindie_refused: set[tuple[object, ...]] = set()  # it logs an error each time, so ask once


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
    from mindiesd.utils.exception import ParametersInvalid

    kernel = os.environ.get("MINDIE_SD_FA_TYPE") or _MINDIE_KERNEL  # the variable overrides our choice
    case = (attention_forward, kernel, query.device, query.dtype)
    if case in _mindie_refused or (kernel != _MINDIE_KERNEL and (attn_mask is not None or is_causal)):
        return NotImplemented
    mask = _full_mask(attn_mask, is_causal, query, key)
    tensors = (tensor.transpose(1, 2) for tensor in (query, key, value))  # its plain math ignores `head_first`
    try:
        out = attention_forward(*tensors, attn_mask=mask, scale=scale, opt_mode="manual", op_type=_MINDIE_KERNEL)
    except ParametersInvalid as error:  # as on an Ascend 310, which lacks that kernel
        _mindie_refused.add(case)
        warnings.warn(f"MindIE refused attention in {query.dtype}, so SDPA runs: {error}", AccelWarning, stacklevel=2)
        return NotImplemented
    return out.transpose(1, 2) if mask is None else _zero_hidden_rows(out.transpose(1, 2), mask)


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


def try_torch_npu() -> None:
    """Raises on a chip that lacks the kernel."""
    x = torch.zeros(1, 1, 16, 64, dtype=torch.float16, device="npu")
    torch_npu(x, x, x, attn_mask=None, is_causal=False, scale=1.0).cpu()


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
