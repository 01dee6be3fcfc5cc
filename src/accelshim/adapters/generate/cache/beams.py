"""Reordering a cache for beam search. Stock copies all of it at each step; this copies only what differs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from accelshim.adapters.generate.cache import room
from accelshim.adapters.generate.cache.layers import parts_of
from accelshim.base.thread_state import PerThread


class Beams:
    """What one `generate` knows of its cache's rows. No code of the user's may see that cache meanwhile."""

    def __init__(self) -> None:
        self._shared: list[list[int]] = []  # how many leading tokens each two rows have in common
        self._length = 0
        self._origins: list[int] = []  # for each row of the encoder's keys, the first step's row that it equals
        self._of_encoder: list[int] = []  # the ids of those tensors, as they were left

    def reorder(self, cache: Any, order: Tensor) -> None:
        own, *cross = parts_of(cache)
        rows = order.tolist()
        self._reorder_tokens(_plain(own, order), rows)
        for part in cross:
            self._reorder_encoder(_plain(part, order), rows)

    def _reorder_tokens(self, states: list[dict[str, Any]], order: list[int]) -> None:
        """Only the rows that change are copied, from the token at which they parted."""
        shapes = {state[name].shape[:3:2] for state in states for name in room.HALVES}
        columns = [room.held_alone(states, name) for name in room.HALVES] if len(shapes) == 1 else [None]
        if None in columns or shapes != {(len(order), length := states[0]["keys"].shape[2])}:
            self._shared = []
            return _select(states, order)
        known = self._shared if self._shared and length == self._length + 1 else [[0] * len(order)] * len(order)
        self._shared, self._length = [[length if a == b else known[a][b] for b in order] for a in order], length
        if changing := [row for row, source in enumerate(order) if row != source]:
            first = min(known[row][order[row]] for row in changing)
            rows, sources = torch.tensor([changing, [order[row] for row in changing]], device="cpu")
            for half in (half for column in columns for half in column or ()):
                tail = half.narrow(2, first, length - first)
                tail.index_copy_(0, rows, tail.index_select(0, sources))

    def _reorder_encoder(self, states: list[dict[str, Any]], order: list[int]) -> None:
        """The beams of one input have the same keys, so after the first step nothing moves, and one row serves all."""
        is_known = self._of_encoder == _ids(states) and len(self._origins) == len(order)
        before = self._origins if is_known else list(range(len(order)))
        self._origins = [before[row] for row in order]
        if self._origins != before:
            alike = len(set(self._origins)) == 1
            _select(states, order[:1] if alike else order, len(order))
        self._of_encoder = _ids(states)


BEAMS: PerThread[Beams | None] = PerThread(None)


def reorder(original: Callable[..., None], cache: Any, beam_idx: Tensor) -> None:
    """Wraps `reorder_cache` of transformers' caches."""
    beams = BEAMS.value
    if beams is None or not beam_idx.is_cpu or any(type(part) is not DynamicCache for part in parts_of(cache)):
        return original(cache, beam_idx)
    beams.reorder(cache, beam_idx)


def _plain(cache: Any, order: Tensor) -> list[dict[str, Any]]:
    """The `__dict__` of each layer that holds just keys and values. The others' own code reorders them here."""
    states = []
    for layer in cache.layers:
        is_stock = type(layer) is DynamicLayer and "reorder_cache" not in vars(layer)
        if is_stock and room.can_grow(layer) and layer.keys.is_cpu:
            states.append(vars(layer))
        else:
            layer.reorder_cache(order)
    return states


def _select(states: list[dict[str, Any]], order: list[int], rows: int = -1) -> None:
    index = torch.tensor(order, device="cpu")
    for state in states:
        state.update({name: state[name].index_select(0, index).expand(rows, -1, -1, -1) for name in room.HALVES})


def _ids(states: list[dict[str, Any]]) -> list[int]:
    return [id(state[name]) for state in states for name in room.HALVES]
