"""The few lengths at which prompts and caches are compiled, and padding to them."""

from __future__ import annotations

import torch

LONGEST_CHUNK = 128
_SHORTEST_CHUNK = 16


def bucket(length: int, unit: int = _SHORTEST_CHUNK) -> int:
    """The first of 1, 2, 3, 4, 6, 8, 12, 16, ... times `unit` that holds `length`."""
    units = max(-(-length // unit), 1)
    step = 1 << max((units - 1).bit_length() - 2, 0)
    return -(-units // step) * step * unit


def chunk_length(tokens: int) -> int:
    """A prompt goes through the model in chunks of this one length, the last of them padded."""
    return min(bucket(tokens), LONGEST_CHUNK)


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def padded(tensor: torch.Tensor, dim: int, length: int) -> torch.Tensor:
    """A dense copy, with zeros after the end of `dim` up to `length`. Its strides depend on its shape alone."""
    shape = list(tensor.shape)
    shape[dim] = length
    result = tensor.new_zeros(shape)
    result.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
    return result
