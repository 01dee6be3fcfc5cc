"""The cache that the model's code sees during one pass. It is made of the pass's tensors, so it can be traced."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, EncoderDecoderCache, LinearAttentionLayer

from accelshim.adapters.compat.transformers import DummyLayer, active_collector

Pair = tuple[Tensor, Tensor]  # keys and values, each [batch, heads, slots, width]
# A recurrent layer's convolution states, and then as many recurrent states. An indexed layer's has an odd length.
State = tuple[Tensor | None, ...]
INDEXER = "indexer"  # transformers' name for the keys by which indexed attention selects tokens


class WriteSlots:
    """Where a pass's tokens go: after `start` others, into `slots` of `size`. Masks are made for `capacity` keys."""

    def __init__(self, start: Tensor, slots: Tensor, size: int, capacity: int) -> None:
        self.start, self.slots, self.size, self.capacity = start, slots, size, capacity


class AttentionLayer(CacheLayerMixin):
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
            AttentionLayer.lazy_initialization(self, keys, values)
        self.written, slots = True, self.write.slots
        return self.keys.index_copy_(2, slots, keys), self.values.index_copy_(2, slots, values)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.write.capacity, 0

    def get_seq_length(self) -> Tensor:
        return self.write.start + self.write.slots.shape[0] if self.written else self.write.start

    def get_max_length(self) -> int:
        return self.write.capacity


class RecurrentLayer(LinearAttentionLayer):
    """transformers' own layer for linear attention, Mamba and short convolutions. It updates a state in place."""

    def __init__(self, state: State, start: Tensor) -> None:
        count = len(state) // 2
        self.number_of_states, self.record_past, self.device = count, False, start.device
        self.cumulative_length_linear = start.clone()
        self.set_state(state)

    def set_state(self, state: State) -> None:
        count = self.number_of_states
        self.conv_states, self.recurrent_states = dict(enumerate(state[:count])), dict(enumerate(state[count:]))
        self.is_conv_states_initialized = {i: part is not None for i, part in self.conv_states.items()}
        self.is_recurrent_states_initialized = {i: part is not None for i, part in self.recurrent_states.items()}
        self.has_previous_state = dict(self.is_conv_states_initialized)
        self.conv_kernel_size = {i: None if part is None else part.shape[-1] for i, part in self.conv_states.items()}

    def state(self) -> State:
        return *self.conv_states.values(), *self.recurrent_states.values()


class HybridLayer(RecurrentLayer, AttentionLayer):
    """A block that has both attention and a recurrent state."""

    def __init__(self, pair: Pair | None, write: WriteSlots, is_sliding: bool, state: State) -> None:
        AttentionLayer.__init__(self, pair, write, is_sliding)
        RecurrentLayer.__init__(self, state, write.start)

    get_seq_length = AttentionLayer.get_seq_length
    get_max_length = AttentionLayer.get_max_length


class IndexedLayer(AttentionLayer):
    """Sparse attention. Beside the keys, it keeps one for each group of tokens, and the tail of an unfinished group."""

    def __init__(self, pair: Pair | None, write: WriteSlots, is_sliding: bool, state: State) -> None:
        super().__init__(pair, write, is_sliding)
        self.set_state(state)

    def set_state(self, state: State) -> None:
        self.group_keys, self.tail, _ = state

    def state(self) -> State:
        return self.group_keys, self.tail, None

    def add_groups(
        self,
        keys: Tensor,
        counts: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = INDEXER,
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        """Takes the arguments of `update_compressed_states`. `counts` are of the real tokens up to each position."""
        if name != INDEXER or (tail is not None and tail.shape[1] != group_size):
            raise NotImplementedError("it compresses more than an indexer's keys")
        if tail is not None:
            self.tail = tail.contiguous() if self.tail is None else self.tail.copy_(tail)
        if self.group_keys is None:
            self.group_keys = keys.new_zeros(keys.shape[0], -(-self.write.capacity // group_size), keys.shape[2])
        first = counts[:, -query_length - 1, None] // group_size
        slots = first + torch.arange(keys.shape[1], device=keys.device)
        return self.group_keys.scatter_(1, slots[..., None].expand_as(keys), keys)


class CrossLayer(CacheLayerMixin):
    """The encoder's keys and values, which the first pass computes."""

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


def make_layer(pair: Pair | None, write: WriteSlots, is_sliding: bool | None, state: State | None) -> Any:
    """`is_sliding` is None for a layer without attention, and `state` for one without a recurrent state."""
    if is_sliding is None:
        return DummyLayer() if state is None else RecurrentLayer(state, write.start)
    if state is None:
        return AttentionLayer(pair, write, is_sliding)
    return (IndexedLayer if len(state) % 2 else HybridLayer)(pair, write, is_sliding, state)


class _WithIndexer(Cache):
    def get_compression_tail(self, layer_idx: int) -> Tensor | None:
        return self.layers[layer_idx].tail

    def update_compressed_states(self, keys: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Tensor:
        return self.layers[layer_idx].add_groups(keys, *args, **kwargs)


class PassCache(_WithIndexer):
    """A layer for each of the model's."""

    def __init__(self, layers: list[Any], write: WriteSlots) -> None:
        super().__init__(layers=layers)
        self.write = write

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        """Only attention layers count for themselves here: a compiled block leaves no count in the others."""
        layer = self.layers[layer_idx]
        return layer.get_seq_length() if isinstance(layer, AttentionLayer) else self.write.start


class GlueCache(PassCache):
    """For the code between the blocks, when those are traced apart from it."""

    def __init__(self, layers: list[Any], write: WriteSlots, sliding: WriteSlots) -> None:
        super().__init__(layers, write)
        self.sliding = sliding

    def hand_over(self) -> tuple[Tensor, ...]:
        """Called for each block. Its writes leave no mark here, so any later question to the cache must fail."""
        if active_collector.get():
            raise NotImplementedError("hooks on the blocks collect their outputs")
        self.layers = None
        return self.write.start, self.write.slots, self.sliding.slots


class BlockCache(_WithIndexer):
    """The layer of one block. It never looks at a layer's number, so equal blocks share one trace."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layers=_AtEveryIndex(layer))

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Pair:
        return self.layers[0].update(key_states, value_states)

    def get_seq_length(self, layer_idx: int = 0) -> Tensor:
        return self.layers[0].get_seq_length()

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return super().has_previous_state(0, state_idx)

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return super().get_conv_state(0, state_idx)

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return super().get_recurrent_state(0, state_idx)

    def update_conv_state(self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any) -> Tensor:
        return super().update_conv_state(conv_states, 0, state_idx, **kwargs)

    def update_recurrent_state(
        self, recurrent_states: Any, layer_idx: int, state_idx: int = 0, **kwargs: Any
    ) -> Tensor:
        return super().update_recurrent_state(recurrent_states, 0, state_idx, **kwargs)

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        super().increase_count(0, state_idx)

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0


class BlockCrossCache(EncoderDecoderCache):
    """The same for a block with cross-attention."""

    def __init__(self, layer: Any, cross: CrossLayer) -> None:
        self.self_attention_cache, self.cross_attention_cache = BlockCache(layer), BlockCache(cross)
        self.is_updated = _AtEveryIndex(cross.keys is not None)


class _AtEveryIndex:
    """Stands in for a list or a dict, of which a block uses only its own entry."""

    def __init__(self, entry: Any) -> None:
        self.entry = entry

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: Any) -> Any:
        return self.entry

    def __setitem__(self, index: Any, entry: Any) -> None:
        self.entry = entry

    def __iter__(self) -> Any:
        return iter([self.entry])

    get = __getitem__


def pair_of(layer: Any) -> Pair | None:
    return None if getattr(layer, "keys", None) is None else (layer.keys, layer.values)


def adopt(layer: Any, made: Pair | None) -> None:
    """Give `layer` the buffers that a compiled block made for it, if it made any."""
    if made is not None:
        (layer.keys, layer.values), layer.made = made, True


def made_pair(layer: Any) -> Pair | None:
    return (layer.keys, layer.values) if getattr(layer, "made", False) else None


def made_state(layer: Any, before: State | None) -> State | None:
    """The layer's state, if it is no longer held by the tensors `before`."""
    if before is None or all(new is old for new, old in zip(layer.state(), before, strict=True)):
        return None
    return layer.state()


def _layout(states: Tensor) -> tuple[Any, ...]:
    batch, heads, _, width = states.shape
    return batch, heads, width, states.dtype
