"""The cache layers that the model's code sees for the length of one step."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

Pair = tuple[Tensor, Tensor]  # keys and values, each [batch, heads, slots, width]


class WriteSlots:
    """Where a step's tokens go: after `start` others, into `slots` of `size`. Masks are made for `capacity`."""

    def __init__(self, start: Tensor, slots: Tensor, size: int, capacity: int) -> None:
        self.start, self.slots, self.size, self.capacity = start, slots, size, capacity


class Layer(CacheLayerMixin):
    """Writes into the buffers that it is given. If there are none, or they do not fit, it has `made` its own."""

    is_compileable = is_initialized = True
    keys: Any
    values: Any

    def __init__(self, pair: Pair | None, write: WriteSlots, is_sliding: bool) -> None:
        self.keys, self.values = pair or (None, None)
        self.write, self.is_sliding = write, is_sliding
        self.written, self.made = False, False

    def lazy_initialization(self, keys: Tensor, values: Tensor) -> None:
        size = self.write.size
        self.keys, self.values = (new.new_zeros(*new.shape[:2], size, new.shape[3]) for new in (keys, values))
        self.made = True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Pair:
        if self.keys is None or _layout(self.keys) != _layout(keys) or _layout(self.values) != _layout(values):
            self.lazy_initialization(keys, values)
        self.written, slots = True, self.write.slots
        return self.keys.index_copy_(2, slots, keys), self.values.index_copy_(2, slots, values)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.write.capacity, 0

    def get_seq_length(self) -> Tensor:
        return self.write.start + self.write.slots.shape[0] if self.written else self.write.start

    def get_max_length(self) -> int:
        return self.write.capacity


class CrossLayer(CacheLayerMixin):
    """The encoder's keys and values, which the first step computes."""

    is_compileable = is_initialized = True
    keys: Any
    values: Any

    def __init__(self, pair: Pair | None) -> None:
        self.keys, self.values = pair or (None, None)
        self.made = False

    def lazy_initialization(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values, self.made = keys.contiguous(), values.contiguous(), True

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Pair:
        self.lazy_initialization(keys, values)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length(), 0

    def get_seq_length(self) -> int:
        return 0 if self.keys is None else self.keys.shape[2]

    def get_max_length(self) -> int:
        return self.get_seq_length()


class PassCache(Cache):
    """A layer for each of the model's."""


class BlockCache(Cache):
    """The layer of one block. It never looks at a layer's number, so equal blocks share one trace."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Pair:
        return self.layers[0].update(keys, values)

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return self.layers[0].get_seq_length()


def made_by(layer: Any) -> Pair | None:
    return (layer.keys, layer.values) if getattr(layer, "made", False) else None


def _layout(states: Tensor) -> tuple[Any, ...]:
    batch, heads, _, width = states.shape
    return batch, heads, width, states.dtype
