"""The few lengths at which prompts and caches are compiled, and padding to them."""

from __future__ import annotations

import sys
from typing import Any

import torch

from accelshim.devices import get_device

LONGEST_CHUNK = 256
_CHUNK_UNIT = 16
_CACHE_UNIT = 128
_MOST_FREE_TOKENS = 2048
LOOKAHEAD = 256  # tokens that a dynamic cache gets room for, beyond those that it needs
_STATIC_CHUNKS = (16, 64, LONGEST_CHUNK)  # where each length is a build by a slow compiler


def bucket(length: int, unit: int = _CHUNK_UNIT) -> int:
    """The first of 1, 2, 3, 4, 6, 8, 12, 16, ... times `unit` that holds `length`."""
    units = max(-(-length // unit), 1)
    return round_up(units, 1 << max((units - 1).bit_length() - 2, 0)) * unit


def beyond(length: int) -> int:
    """A bucket with some padding. An encoder drops a mask that hides nothing, and would be traced again without it."""
    return max(bucket(length), round_up(length + 1, _CHUNK_UNIT))


def cache_length(tokens: int) -> int:
    return bucket(tokens, _CACHE_UNIT)


def free_tokens(config: Any, batch: int, heads: tuple[Any, Any] | None) -> int:
    """A cache of this length is about a tenth of the weights, or less. It costs little, and spares new lengths.

    `heads` are the number and the width of the key heads. A layer's weights are some ten squares of the model's width.
    """
    if heads is None or not all(isinstance(part, int) for part in heads):
        return 0
    tokens = config.hidden_size**2 // (2 * batch * heads[0] * heads[1])
    return min(1 << tokens.bit_length() >> 1, _MOST_FREE_TOKENS)


def chunk_lengths(tokens: int, place: torch.device, given: int | None, continues: bool = False) -> list[int]:
    """The pieces in which a prompt goes through the model. The last is padded. `given` is the caller's own length.

    A few tokens that `continue` a text, as the drafts of assisted decoding do, get less padding.
    """
    static = get_device(place).static_shapes
    if continues and not given and not static and tokens < _CHUNK_UNIT:
        return [bucket(tokens, 2)]
    whole, rest = divmod(tokens, given or LONGEST_CHUNK)
    if given or not rest:
        return [given or LONGEST_CHUNK] * (whole + bool(rest))
    return [LONGEST_CHUNK] * whole + [next(n for n in _STATIC_CHUNKS if n >= rest) if static else bucket(rest)]


def within_positions(length: int, needed: int, config: Any) -> int:
    """`length`, but not past the model's table of positions, unless the `needed` part is itself."""
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", sys.maxsize)
    return min(length, limit) if needed <= limit else length


def round_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def padded(tensor: torch.Tensor, dim: int, length: int, fill: int = 0) -> torch.Tensor:
    """A dense copy, with `fill` after the end of `dim` up to `length`. Its strides depend on its shape alone."""
    shape = list(tensor.shape)
    shape[dim] = length
    result = tensor.new_full(shape, fill)
    result.narrow(dim, 0, tensor.shape[dim]).copy_(tensor)
    return result
