"""The padded buffers behind one of transformers' caches, and keeping the two in step.

Outside `generate`, a call loads the buffers from the cache and stores them back. Within it, the cache is on loan: its
layers are replaced by stand-ins that answer the loop's questions from the buffers, until the call ends or until
somebody asks for more.
"""

from __future__ import annotations

import math
import mmap
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    EncoderDecoderCache,
    LinearAttentionLayer,
    StaticCache,
    StaticLayer,
)

from accelshim.adapters.compat.transformers import recurrent_count
from accelshim.adapters.generate.cache import stored_layers
from accelshim.adapters.generate.cache.stored_layers import KINDS, CrossKeyValues, Indexed, KeyValues, both
from accelshim.adapters.generate.cache.traced_layers import Pair, State
from accelshim.adapters.generate.sizes import round_up

_RING_UNIT = 16
_LEAST_MAPPED_BYTES = 128 << 10


def why_not_buffered(cache: Any, windows: tuple[int, ...]) -> str | None:
    """`windows` has the sliding window of each layer by the model's configuration, or 0."""
    own = self_attention(cache)
    for part in (own, cache.cross_attention_cache) if own is not cache else (own,):
        if type(part) not in (DynamicCache, StaticCache):
            return f"the cache is a {type(part).__name__}; a DynamicCache or a StaticCache is compiled"
        if part.offloading:
            return "the cache is offloaded"
        if part is not own and any(type(layer) not in (DynamicLayer, StaticLayer) for layer in part.layers):
            return "the cache of the encoder's keys has layers other than plain keys and values"
    if len(own.layers) not in (0, len(windows)):
        return f"the cache has {len(own.layers)} layers, and the model has {len(windows)}"
    for layer, window in zip(own.layers, windows, strict=False):
        if type(layer) not in KINDS:
            return f"the cache has a {type(layer).__name__}, which is not compiled"
        if (isinstance(layer, LinearAttentionLayer) or KINDS[type(layer)] is Indexed) and layer.record_past:
            return "a recurrent or indexed layer records its past states, as assisted decoding needs"
        if getattr(layer, "sliding_window", window) != window:
            return "the cache has another sliding window than the model"
    if own.layers and not any(KINDS[type(layer)] or recurrent_count(layer) is not None for layer in own.layers):
        return "no layer of the cache counts its tokens in this release of transformers"
    if len({int(layer.get_seq_length()) for layer in own.layers if KINDS[type(layer)]}) > 1:
        return "the layers of the cache hold different numbers of tokens"
    return None


def self_attention(cache: Any) -> Any:
    return cache.self_attention_cache if type(cache) is EncoderDecoderCache else cache


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, place: torch.device) -> Tensor:
    """Most slots of a cache are never reached. Fresh pages are zeros already, and cost nothing until used."""
    size = math.prod(shape) * dtype.itemsize
    if place.type != "cpu" or size < _LEAST_MAPPED_BYTES:
        return torch.zeros(shape, dtype=dtype, device=place)
    return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype).resize_(shape)


class Buffers:
    """For a cache that has passed `why_not_buffered`. It holds the cache's layers, and not the cache."""

    def __init__(self, cache: Any, windows: tuple[int, ...], place: torch.device) -> None:
        own = self_attention(cache)
        self.place, self.in_inference_mode = place, torch.is_inference_mode_enabled()
        self._lists = [own.layers] if own is cache else [own.layers, cache.cross_attention_cache.layers]
        for layers in self._lists:  # a cache made without a configuration gets its layers at the first call
            layers += [DynamicLayer() for _ in windows[len(layers) :]]
        self._layers = [list(layers) for layers in self._lists]
        self.attention: list[KeyValues | None] = [
            kind(layer, window * layer.is_sliding, place) if (kind := KINDS[type(layer)]) else None
            for layer, window in zip(own.layers, windows, strict=True)
        ]
        self.cross = [CrossKeyValues(layer, place) for layers in self._lists[1:] for layer in layers]
        self.recurrent = [layer if isinstance(layer, LinearAttentionLayer) else None for layer in own.layers]
        self.has_states = any(state is not None for state in self.states())
        self._stored = [part for part in self.attention if part is not None]
        self.windows = tuple(None if part is None else part.window for part in self.attention)
        self.room = min(filter(None, (part.room() for part in self._stored)), default=None)
        self._is_updated: dict[int, bool] = getattr(cache, "is_updated", {})
        self.capacity = self.ring_size = 0
        self.is_loaded = self.is_lent = False

    def serves(self, cache: Any) -> bool:
        """Whether these are still the buffers for `cache`, whose layers a user can replace."""
        same = self_attention(cache).layers is self._lists[0] and (self.is_lent or self._lists == self._layers)
        return same and self.in_inference_mode == torch.is_inference_mode_enabled()

    @property
    def length(self) -> int:
        """The number of tokens so far."""
        if self._stored:
            return self._stored[0].length if self.is_loaded else int(self._stored[0].layer.get_seq_length())
        return int(next(layer for layer in self.recurrent if layer is not None).get_seq_length())

    def reserve(self, capacity: int, longest_pass: int, encoder_sizes: tuple[int, int]) -> None:
        """Make the buffers current, with `capacity` slots. `encoder_sizes` is the encoder's length, and that padded."""
        # A pass must not overwrite what its first token still sees.
        widest = max((part.window for part in self._stored), default=0)
        ring_size = min(round_up(widest + longest_pass - 1, _RING_UNIT), capacity) if widest else capacity
        if self.is_loaded and (capacity, ring_size) == (self.capacity, self.ring_size):
            return
        self.capacity, self.ring_size = capacity, ring_size
        for part in self._stored:
            (part.resize if self.is_loaded else part.load)(self._slots(part))
        if not self.is_loaded:
            for index, cross in enumerate(self.cross):
                cross.load(encoder_sizes[0] if self._is_updated.get(index) else 0, encoder_sizes[1])
        self.is_loaded = True

    def allocate(self, batch: int, heads: Any, width: Any, dtype: torch.dtype) -> None:
        """By the configuration's word, for all layers or for each. A pass replaces buffers that turn out not to fit."""
        for index, part in enumerate(self.attention):
            count, size = (value[index] if isinstance(value, list) else value for value in (heads, width))
            if part is not None and part.pair is None and count and size:
                shape = batch, count, self._slots(part), size
                part.pair = both(_zeros(shape, dtype, self.place) for _ in range(2))

    def pairs(self) -> list[Pair | None]:
        return [None if part is None else part.pair for part in self.attention]

    def states(self) -> list[State | None]:
        return [
            part.state if isinstance(part, Indexed) else None if layer is None else stored_layers.recurrent_state(layer)
            for part, layer in zip(self.attention, self.recurrent, strict=True)
        ]

    def static_batch(self) -> int | None:
        """The batch size that a static cache has been given, if it has."""
        return getattr(self._stored[0].layer, "batch_size", None) if self._stored else None

    def set_states(self, states: dict[str, State]) -> None:
        for index, state in states.items():
            if isinstance(part := self.attention[int(index)], Indexed):
                part.state = state
            else:
                stored_layers.set_recurrent_state(self.recurrent[int(index)], state)

    def ring(self, end: int) -> Tensor | None:
        """The position in each slot of a ring, once those before `end` are written. None if nothing wraps around."""
        if self.ring_size == self.capacity:
            return None
        slots = torch.arange(self.ring_size, device="cpu")
        return (slots + (end - 1 - slots).clamp(min=0) // self.ring_size * self.ring_size).to(self.place)

    def advance(self, count: int, made: dict[str, Pair], encoder_length: int) -> None:
        """After a pass of `count` tokens. `made` has its new buffers, by their index in `attention + cross`."""
        for key, pair in made.items():
            if (index := int(key) - len(self.attention)) >= 0:
                cross, self._is_updated[index] = self.cross[index], True
                cross.pair, cross.length = pair, encoder_length or pair[0].shape[2]
            elif self.length:
                raise ValueError("The cache holds keys of another shape or dtype than this call computes.")
            elif (part := self.attention[index]) is not None:
                part.pair = pair
        for part in self._stored:
            part.length += count
        if self.has_states:
            for layer in self.recurrent:
                if layer is not None and (seen := recurrent_count(layer)) is not None:
                    layer.cumulative_length_linear = seen + count

    def repeat_rows(self, copies: int) -> None:
        """Each row of the batch becomes that many. Not for layers with other state than keys and values."""
        for part in self._stored:
            if part.pair is not None:
                part.pair = both(half.repeat_interleave(copies, 0) for half in part.pair)
        for cross in self.cross:
            cross.repeat_rows(copies)

    def lend(self) -> None:
        """Put stand-ins in place of the cache's layers, until `store`."""
        if not self.is_lent:
            self.is_lent = True
            owners: list[list[Any]] = [self.attention, self.cross]
            for layers, parts in zip(self._lists, owners, strict=False):
                layers[:] = [_LentLayer(self, layer, part) for layer, part in zip(layers, parts, strict=True)]

    def store(self, compact: bool = True) -> None:
        """Leave the cache as its own code would have. With `compact`, the buffers are given up one by one."""
        if self.is_lent:
            for layers, own in zip(self._lists, self._layers, strict=True):
                layers[:] = own
        loaded, self.is_loaded, self.is_lent = self.is_loaded, False, False
        parts: list[KeyValues | CrossKeyValues] = [*self._stored, *self.cross] if loaded else []
        for part in parts:
            if part.pair is not None and (part.length or part.layer.is_initialized):
                part.store(compact)
            if compact:
                part.pair = None

    def _slots(self, part: KeyValues) -> int:
        return self.ring_size if part.window else self.capacity


class _LentLayer:
    """Stands in for a layer of transformers'. Any use but those below ends the loan, and goes to the layer itself."""

    is_compileable = False  # so that transformers leaves the masks to the model, and compiles nothing itself
    _HARMLESS = frozenset(
        {"is_sliding", "is_croppable", "supports_early_init", "record_past", "get_max_length", "max_cache_len"}
        | {"activate_past_recording", "has_previous_state", "recurrent_states_to_keep", "sliding_window"}
    )
    _buffers: Buffers
    _layer: Any
    _part: KeyValues | CrossKeyValues | None

    def __init__(self, buffers: Buffers, layer: Any, part: KeyValues | CrossKeyValues | None) -> None:
        vars(self).update(_buffers=buffers, _layer=layer, _part=part)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._layer)

    @property
    def is_initialized(self) -> bool:
        return self._layer.is_initialized or (self._live() and self.get_seq_length() > 0)

    def get_seq_length(self) -> Any:
        return self._part.length if self._part and self._live() else self._layer.get_seq_length()

    def crop(self, tokens_to_remove: int) -> None:
        plain = self._live() and not isinstance(self._layer, LinearAttentionLayer) and tokens_to_remove <= 0
        if not (plain and (self._part is None or self._part.crop(-int(tokens_to_remove)))):
            self._own().crop(tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        pair = self._part and self._part.pair
        if not self._live() or (pair and len(pair[0]) != len(beam_idx)):
            return self._own().reorder_cache(beam_idx)
        if isinstance(self._layer, LinearAttentionLayer):
            LinearAttentionLayer.reorder_cache(self._layer, beam_idx)
        if self._part is not None:
            self._part.reorder(beam_idx)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer if name in self._HARMLESS else self._own(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._own(), name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._own().__reduce_ex__(protocol)

    def _live(self) -> bool:
        return self._buffers.is_lent and self._buffers.is_loaded

    def _own(self) -> Any:
        if self._buffers.is_lent:
            self._buffers.store()
        return self._layer
