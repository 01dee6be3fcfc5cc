"""Each kind of layer in transformers' caches: how its contents get into our buffers, and back again.

A buffer is longer than its contents, so that a pass has the same shapes from token to token. Position `p` lives in slot
`p % slots`, which makes a sliding layer's buffer a ring.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils as stock

from accelshim.adapters.compat.transformers import DummyLayer, DynamicCompressedLayer, mark_initialized
from accelshim.adapters.generate.cache.traced_layers import INDEXER, Pair, State
from accelshim.adapters.generate.host import host_for
from accelshim.adapters.generate.sizes import padded


class KeyValues:
    """The keys and values of one attention layer. `window` is 0 if it sees every token."""

    def __init__(self, layer: Any, window: int, place: torch.device) -> None:
        self.layer, self.window, self.place, self.host = layer, window, place, host_for(place)
        self.pair: Pair | None = None
        self.length = 0
        self._shared_prefixes: tuple[tuple[int, ...], ...] | None = None

    def contents(self) -> Pair:
        """The latest positions that `layer` holds."""
        raise NotImplementedError

    def store(self, compact: bool) -> None:
        """Bring `layer` up to date. Without `compact` it may be left with views of the buffers."""
        raise NotImplementedError

    def room(self) -> int | None:
        """The most tokens that `layer` takes, if there is a limit."""
        return None

    def load(self, slots: int) -> None:
        self.length, self._shared_prefixes = int(self.layer.get_seq_length()), None
        if self.length:
            self._fill(self.contents(), slots)
        else:
            self.pair = None

    def resize(self, slots: int) -> None:
        if self.pair is not None and self.pair[0].shape[2] != slots:
            self._fill(self.latest(self.length), slots)

    def latest(self, count: int) -> Pair:
        """Up to `count` positions, the oldest first, on the host. They may be views of the buffers."""
        assert self.pair is not None
        slots = self.pair[0].shape[2]
        count = min(count, self.length, slots)
        if self.length <= slots:
            return both(part.to(self.host).narrow(2, self.length - count, count) for part in self.pair)
        return both(part.to(self.host).index_select(2, self._slots_of(count, slots)) for part in self.pair)

    def crop(self, count: int) -> bool:
        """Forget the last tokens; the mask hides what they leave behind. False if only `layer` can do or refuse it."""
        if 0 < self.window <= self.length or count > self.length:
            return False
        self.length, self._shared_prefixes = self.length - count, None
        return True

    def reorder(self, order: Tensor) -> None:
        """As for beams. Only the rows that change are copied, from the position at which they parted."""
        if self.pair is None:
            return
        if self.host != self.place or self.length > self.pair[0].shape[2]:
            self.pair = both(part.index_select(0, order.to(self.place)) for part in self.pair)
            return
        self._shared_prefixes, moves = _plan_reorder(self._shared_prefixes, tuple(order.tolist()), self.length)
        if moves is not None:
            rows, sources, first = moves
            for part in self.pair:
                tail = part.narrow(2, first, self.length - first)
                tail.index_copy_(0, rows.to(self.place), tail.index_select(0, sources.to(self.place)))

    def _fill(self, pair: Pair, slots: int) -> None:
        count = min(pair[0].shape[2], slots)
        parts = (part.to(self.host).narrow(2, part.shape[2] - count, count) for part in pair)
        index = self._slots_of(count, slots)
        self.pair = both(
            part.new_zeros(*part.shape[:2], slots, part.shape[3]).index_copy_(2, index, part).to(self.place)
            for part in parts
        )

    def _slots_of(self, count: int, slots: int) -> Tensor:
        return torch.arange(self.length - count, self.length, device=self.host) % slots


class Dynamic(KeyValues):
    """Between the calls of a user's own loop, the layer holds views of the buffers, and nothing is copied.

    Tokens are only ever added behind those views. If the layer comes back with any other tensors, as after a crop, it
    gets new buffers, so that nothing which the user may have kept is overwritten.
    """

    _views: Pair | tuple[None, None] = (None, None)

    def contents(self) -> Pair:
        return self.layer.keys, self.layer.values

    def load(self, slots: int) -> None:
        if self._views[0] is None or any(a is not b for a, b in zip(self._views, self.contents(), strict=True)):
            super().load(slots)
        self.resize(slots)

    def crop(self, count: int) -> bool:
        return self._views[0] is None and super().crop(count)

    def store(self, compact: bool) -> None:
        pair = self.latest(self.length)
        if compact or self.host != self.place:
            pair = both(_own_copy(part, self.place) for part in pair)
        else:
            self._views = pair
        _hand_over(self.layer, pair)


class Indexed(Dynamic):
    """For sparse attention: also the indexer's keys, one for each group of tokens, and the tail of the last group."""

    state: State = (None, None, None)

    def load(self, slots: int) -> None:
        held = self.layer.compressed_states.get(INDEXER), self.layer.compression_tails.get(INDEXER), None
        self.state = tuple(None if part is None else _own_copy(part, self.place) for part in held)
        super().load(slots)

    def resize(self, slots: int) -> None:
        super().resize(slots)
        keys, tail, _ = self.state
        if keys is not None and keys.shape[1] != self._groups(slots):
            self.state = padded(keys[:, : self._groups(self.length)], 1, self._groups(slots)), tail, None

    def crop(self, count: int) -> bool:
        return count == 0

    def reorder(self, order: Tensor) -> None:
        super().reorder(order)
        self.state = tuple(None if part is None else part.index_select(0, order.to(self.place)) for part in self.state)

    def store(self, compact: bool) -> None:
        super().store(compact)
        keys, tail, _ = self.state
        if keys is not None:
            self.layer.compressed_states[INDEXER] = _own_copy(keys[:, : self._groups(self.length)], self.place)
        if tail is not None:
            self.layer.compression_tails[INDEXER] = tail

    def _groups(self, tokens: int) -> int:
        return tokens if (tail := self.state[1]) is None else -(-tokens // tail.shape[1])


class DynamicSliding(KeyValues):
    """It keeps the last `window - 1` positions; while it records for assisted decoding, all since the last crop."""

    _oldest = 0  # the first position that a recording layer still holds

    def contents(self) -> Pair:
        return self.layer.keys, self.layer.values

    def load(self, slots: int) -> None:
        super().load(slots)
        self._oldest = self.length and self.length - self.layer.keys.shape[2]

    def crop(self, count: int) -> bool:
        if self.length < self.window or not self.layer.record_past:
            return super().crop(count)
        assert self.pair is not None
        if count + self.window > self.pair[0].shape[2] < self.length:  # the ring has lost what would be seen again
            return False
        self.length, self._shared_prefixes = self.length - count, None
        self._oldest = max(self.length - self.window + 1, 0)
        return True

    def store(self, compact: bool) -> None:
        count = self.length - self._oldest if self.layer.record_past else self.window - 1
        _hand_over(self.layer, both(_own_copy(part, self.place) for part in self.latest(count)))
        self.layer.cumulative_length = self.length


class Static(KeyValues):
    """Its tensors have a fixed length, and are written in place."""

    def room(self) -> int | None:
        return None if 0 < self.window <= self.layer.max_cache_len else self.layer.max_cache_len

    def contents(self) -> Pair:
        return both(part.to(self.host)[:, :, : self.length] for part in (self.layer.keys, self.layer.values))

    def store(self, compact: bool) -> None:
        _fill_static(self.layer, self.latest(self.layer.max_cache_len), self.length, self.place)


class CrossKeyValues:
    """The encoder's keys and values, padded to `slots`. Passes only read them."""

    def __init__(self, layer: Any, place: torch.device) -> None:
        self.layer, self.place, self.host = layer, place, host_for(place)
        self.pair: Pair | None = None
        self.length = 0
        self._origins: list[int] | None = None  # for each row, the row of the first pass that it equals

    def load(self, length: int, slots: int) -> None:
        """`length` is 0 if the layer has not been computed yet."""
        self.length, self.pair, self._origins = length, None, None
        if length:
            parts = (self.layer.keys, self.layer.values)
            self.pair = both(
                part.contiguous() if length == slots else padded(part.to(self.host), 2, slots).to(self.place)
                for part in parts
            )

    def store(self, compact: bool) -> None:
        assert self.pair is not None
        pair = both(part.to(self.host)[:, :, : self.length] for part in self.pair)
        if isinstance(self.layer, stock.StaticLayer):
            _fill_static(self.layer, pair, self.length, self.place)
        else:
            _hand_over(self.layer, both(part.contiguous().to(self.place) for part in pair))

    def crop(self, count: int) -> bool:
        return False

    def repeat_rows(self, copies: int) -> None:
        if self.pair is not None:
            rows = len(self.pair[0])
            self._origins = list(range(rows))
            self.reorder(torch.arange(rows * copies, device="cpu") // copies)

    def reorder(self, order: Tensor) -> None:
        """The beams of one input have the same keys, so after the first step nothing moves, and one row serves all."""
        if self.pair is None:
            return
        before = self._origins or list(range(len(order)))
        self._origins = [before[row] for row in order.tolist()]
        if self._origins == before:
            return
        if len(set(self._origins)) == 1 and self.place.type == "cpu":
            self.pair = both(part.index_select(0, order[:1]).expand(len(order), -1, -1, -1) for part in self.pair)
        else:
            self.pair = both(part.index_select(0, order.to(self.place)) for part in self.pair)


def recurrent_state(layer: Any) -> State:
    """A recurrent layer's tensors have a fixed size, so passes work on those themselves."""
    tables = (layer.conv_states, layer.recurrent_states)
    return tuple([part if layer.has_previous_state[i] else None for table in tables for i, part in table.items()])


def set_recurrent_state(layer: Any, state: State) -> None:
    count = layer.number_of_states
    for i, (convolved, recurrent) in enumerate(zip(state[:count], state[count:], strict=True)):
        if convolved is not None:
            layer.conv_states[i], layer.conv_kernel_size[i] = convolved, convolved.shape[-1]
            layer.is_conv_states_initialized[i] = layer.has_previous_state[i] = True
            layer.dtype, layer.device = convolved.dtype, convolved.device
        if recurrent is not None:
            layer.recurrent_states[i], layer.is_recurrent_states_initialized[i] = recurrent, True


# What holds the keys and values of each class of layer that can be compiled; None if it has none.
KINDS: dict[type, type[KeyValues] | None] = {
    stock.DynamicLayer: Dynamic,
    stock.DynamicSlidingWindowLayer: DynamicSliding,
    DynamicCompressedLayer: Indexed,
    stock.StaticLayer: Static,
    stock.StaticSlidingWindowLayer: Static,
    stock.LinearAttentionLayer: None,
    stock.LinearAttentionAndFullAttentionLayer: Dynamic,
    stock.LinearAttentionAndSlidingWindowAttentionLayer: DynamicSliding,
    stock.LinearAttentionAndStaticFullAttentionLayer: Static,
    stock.LinearAttentionAndStaticSlidingWindowAttentionLayer: Static,
    DummyLayer: None,
}


def both(parts: Any) -> Pair:
    keys, values = parts
    return keys, values


def _own_copy(part: Tensor, place: torch.device) -> Tensor:
    return part.clone(memory_format=torch.contiguous_format).to(place)


def _hand_over(layer: Any, pair: Pair) -> None:
    layer.keys, layer.values = pair
    mark_initialized(layer, pair[0])


def _fill_static(layer: Any, pair: Pair, length: int, place: torch.device) -> None:
    keys, values = (padded(part, 2, layer.max_cache_len) for part in pair)
    if layer.is_initialized:
        layer.keys.copy_(keys)
        layer.values.copy_(values)
    else:  # what `lazy_initialization` sets, without its allocation
        _hand_over(layer, (keys.to(place), values.to(place)))
        layer.batch_size, layer.num_heads, _, layer.k_head_dim = keys.shape
        layer.v_head_dim = values.shape[3]
    layer.cumulative_length = layer.cumulative_length.to(place)
    layer.cumulative_length.copy_(torch.tensor(min(length, layer.max_cache_len), device="cpu"))
    if layer.is_sliding:
        layer.cumulative_length_int = length


@functools.lru_cache(maxsize=4)  # every layer of a cache asks the same
def _plan_reorder(shared: Any, order: tuple[int, ...], length: int) -> tuple[Any, tuple[Tensor, Tensor, int] | None]:
    """`shared[i][j]` is how many leading positions rows i and j are known to have in common.

    Returns that table for afterwards, and what to copy: the rows, their sources, and the first position.
    """
    shared = shared or ((0,) * len(order),) * len(order)
    after = tuple(tuple(length if a == b else shared[a][b] for b in order) for a in order)
    rows = [row for row, source in enumerate(order) if row != source]
    if not rows:
        return after, None
    first = min(shared[row][order[row]] for row in rows)
    return after, (torch.tensor(rows, device="cpu"), torch.tensor([order[row] for row in rows], device="cpu"), first)
