"""The keys and values of one `generate` call, and their way out of and back into transformers' own cache.

transformers' static layers end where the call does, so they have no room for a padded prompt, and its sliding layers
shift their contents under the control of a Python int. Here the length is a bucket, and a sliding layer is a ring:
position `p` lives in slot `p % size`.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import EncoderDecoderCache

from accelshim.adapters.generate.cache_layers import Pair
from accelshim.adapters.generate.sizes import padded, round_up

_RING_UNIT = 16


class Buffers:
    """Whatever has a length that depends on the prompt is computed on `host`."""

    def __init__(
        self, windows: tuple[int | None, ...], capacity: int, chunk: int, place: torch.device, host: torch.device
    ) -> None:
        self.windows, self.capacity, self.place, self.host = windows, capacity, place, host
        # A chunk must not overwrite what its first token still sees.
        widest = max(window or 0 for window in windows)
        self.ring_size = min(round_up(widest + chunk - 1, _RING_UNIT), capacity) if widest else capacity
        self.length = 0
        self.pairs: list[Pair | None] = [None] * len(windows)
        self.cross: list[Pair | None] = []

    def allocate(self, batch: int, heads: int | list[int], width: int | list[int], dtype: torch.dtype) -> None:
        """By the configuration's word. A step replaces the buffers of a layer that turns out to need others."""
        per_layer = (value if isinstance(value, list) else itertools.repeat(value) for value in (heads, width))
        for index, (window, count, size) in enumerate(zip(self.windows, *per_layer, strict=False)):
            if window is not None:
                shape = batch, count, self._slots(window), size
                self.pairs[index] = _pair(torch.zeros(shape, dtype=dtype, device=self.place) for _ in range(2))

    def adopt(self, made: dict[str, Pair]) -> None:
        """Take the buffers that a step has made."""
        if self.length and min(map(int, made)) < len(self.pairs):
            raise ValueError("The cache holds keys of another shape or dtype than this call computes.")
        both = [made.get(str(index), old) for index, old in enumerate([*self.pairs, *self.cross])]
        self.pairs, self.cross = both[: len(self.pairs)], both[len(self.pairs) :]

    def ring(self, end: int) -> Tensor | None:
        """The position in each slot of a ring, once those before `end` are written. None if nothing wraps around."""
        if self.ring_size == self.capacity:
            return None
        slots = torch.arange(self.ring_size, device="cpu")
        return (slots + (end - 1 - slots).clamp(min=0) // self.ring_size * self.ring_size).to(self.place)

    def load(self, cache: Any) -> None:
        """Continue from what transformers' `cache` holds. Cross-attention's part is computed again."""
        self.length = int(cache.get_seq_length())
        for index, (window, layer) in enumerate(zip(self.windows, self_attention(cache).layers, strict=True)):
            if window is not None:
                slots = self._kept(layer, window)[-self._slots(window) :]
                kept = min(self.length, layer.max_cache_len)
                self.pairs[index] = _pair(
                    self._spread(part.to(self.host)[:, :, kept - len(slots) : kept], slots, window)
                    for part in (layer.keys, layer.values)
                )

    def store(self, cache: Any) -> None:
        """Leave transformers' `cache` as its own code would have. The buffers are given up one by one."""
        for index, (window, layer) in enumerate(zip(self.windows, self_attention(cache).layers, strict=True)):
            pair, self.pairs[index] = self.pairs[index], None
            if pair is not None and window is not None:
                slots = self._kept(layer, window)
                self._fill(layer, _pair(part.to(self.host).index_select(2, slots) for part in pair), self.length)
        for index, pair in enumerate(self.cross):
            if pair is not None:
                layer = cache.cross_attention_cache.layers[index]
                length = cache.cross_attention_cache.get_max_length()
                self._fill(layer, _pair(part.to(self.host)[:, :, :length] for part in pair), length)
                cache.is_updated[index] = True

    def _slots(self, window: int) -> int:
        return self.ring_size if window else self.capacity

    def _kept(self, layer: Any, window: int) -> Tensor:
        """The slots of the positions that transformers' `layer` keeps, in its order."""
        positions = torch.arange(max(self.length - layer.max_cache_len, 0), self.length, device=self.host)
        return positions % self._slots(window)

    def _spread(self, states: Tensor, slots: Tensor, window: int) -> Tensor:
        batch, heads, _, width = states.shape
        return states.new_zeros(batch, heads, self._slots(window), width).index_copy_(2, slots, states).to(self.place)

    def _fill(self, layer: Any, pair: Pair, length: int) -> None:
        keys, values = (padded(part, 2, layer.max_cache_len) for part in pair)
        if layer.is_initialized:
            layer.keys.copy_(keys)
            layer.values.copy_(values)
        else:  # what `lazy_initialization` sets, without its allocation
            layer.keys, layer.values = keys.to(self.place), values.to(self.place)
            layer.device, layer.is_initialized = layer.keys.device, True
            layer.batch_size, layer.num_heads, _, layer.k_head_dim = keys.shape
            layer.v_head_dim = values.shape[3]
        layer.cumulative_length = layer.cumulative_length.to(self.place)
        layer.cumulative_length.copy_(torch.tensor(min(length, layer.max_cache_len), device="cpu"))
        if layer.is_sliding:
            layer.cumulative_length_int = length


def self_attention(cache: Any) -> Any:
    return cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache


def _pair(parts: Any) -> Pair:
    keys, values = parts
    return keys, values
