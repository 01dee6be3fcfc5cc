"""A 0-d integer tensor in a subscript acts as a number, and torch's indexing insists on knowing its value."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def without_scalar_tensors(x: Tensor, key: Any) -> tuple[Tensor, Any]:
    """A view and a key that mean what `x[key]` does. Each such tensor becomes a `select`, and so stays data."""
    parts = key if isinstance(key, tuple) else (key,)
    for position, part in enumerate(parts):
        if isinstance(part, Tensor) and not part.dim() and part.dtype in (torch.int32, torch.int64):
            before, after = parts[:position], parts[position + 1 :]
            from_end = any(other is Ellipsis for other in before)
            dim = -1 - sum(map(_dimensions, after)) if from_end else sum(map(_dimensions, before))
            return without_scalar_tensors(torch.ops.aten.select.int(x, dim, part.item()), before + after)
    return x, key


def _dimensions(part: Any) -> int:
    """How many dimensions one part of a subscript addresses."""
    if part is None or isinstance(part, bool):
        return 0
    return part.dim() if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8) else 1
