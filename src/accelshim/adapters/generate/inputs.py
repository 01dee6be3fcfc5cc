"""Where a `generate` call keeps its growing tensors, and what is checked before they reach the model."""

from __future__ import annotations

import sys
from typing import Any

import torch

from accelshim.devices import get_device


def host_for(place: torch.device) -> torch.device:
    """Where to compute on tensors whose length varies: not on a device that builds anew for each shape."""
    return torch.device("cpu") if get_device(place).static_shapes else place


def position_limit(config: Any) -> int:
    """Padding must not reach past the model's table of positions, if it has one."""
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", sys.maxsize)


def check_token_ids(model: Any, ids: torch.Tensor) -> None:
    """Not every device checks an index."""
    size = getattr(model.get_input_embeddings(), "num_embeddings", None)
    if size is not None and (wrong := ids[(ids < 0) | (ids >= size)]).numel():
        raise IndexError(f"The token id {int(wrong[0])} is out of range: the model has ids 0 to {size - 1}.")
