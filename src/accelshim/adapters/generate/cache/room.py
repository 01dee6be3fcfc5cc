"""Keys and values with room to grow, so that a new token is written behind the others and nothing is copied.

A layer holds a view of its tokens so far, into a longer buffer. The view's strides say how long that is, so there is
no record to keep beside the cache.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from accelshim._torch_private.memory import own_their_memory

HALVES = ("keys", "values")
_APPENDING = (DynamicLayer.update, DynamicSlidingWindowLayer.update)  # each gives the old tokens and then the new
_LEAST_SPARE, _SPARE_SHARE = 64, 8  # a new buffer has room for that many more tokens, or for an eighth more


def can_grow(layer: Any) -> bool:
    """Whether the layer has tokens, and its `update` only adds to them."""
    if getattr(type(layer), "update", None) not in _APPENDING or getattr(layer, "record_past", False):
        return False
    return all(type(half) is Tensor and half.ndim == 4 and half.numel() for half in (layer.keys, layer.values))


def grown(states: Sequence[dict[str, Any]], name: str, added: int, just_stepped: bool = False) -> list[Tensor]:
    """For each layer, by its `__dict__`: a view of its tensor `name` that goes on for `added` more tokens.

    The tensors have one shape. If they lack the room, or if anyone else holds their memory and would see later
    writes to it, the layers first get copies in new buffers. With `just_stepped`, the tensors are what the last step
    has left in all the layers alike, and nobody has had the chance to take one. So the first speaks for all.
    """
    halves = [state[name] for state in states] if just_stepped else held_alone(states, name)
    batch, heads, length, width = states[0][name].shape
    if halves is None or not _has_room(halves[:1] if just_stepped else halves, length + added):
        halves = []
        for state in states:  # one at a time, so that the cache is never held twice
            state[name] = _in_new_buffer(state[name], length + added)
            halves.append(state[name])
    layout = itertools.repeat((batch, heads, length + added, width)), itertools.repeat(halves[0].stride())
    return list(map(Tensor.as_strided, halves, *layout))


def held_alone(states: Sequence[dict[str, Any]], name: str) -> list[Tensor] | None:
    """The layers' tensors `name`, if nothing else refers to their memory, so that it may be written to."""
    # A new alias takes each one's place. The old one, and its base, then live on only if somebody has kept them.
    halves = [state[name].detach() for state in states]
    for state, half in zip(states, halves, strict=True):
        state[name] = half
    writable = torch.is_inference_mode_enabled() or not any(map(Tensor.is_inference, halves))
    return halves if writable and own_their_memory(halves) else None


def compact(state: dict[str, Any]) -> None:
    """Give a layer, by its `__dict__`, tensors that hold their tokens alone, as stock's do."""
    for name in HALVES:
        if isinstance(half := state.get(name), Tensor) and not half.is_contiguous():
            state[name] = half.contiguous()
        elif isinstance(half, Tensor) and half.untyped_storage().nbytes() > half.nbytes:
            state[name] = half.clone()


def saved_state(original: Callable[..., dict[str, Any]], layer: Any) -> dict[str, Any]:
    """Wraps a layer's `__getstate__`: pickling or copying a view would take its whole buffer along."""
    compact(state := dict(original(layer)))
    return state


def _has_room(halves: list[Tensor], length: int) -> bool:
    """One slot always stays free. A full buffer would be contiguous, and so need a trace of its own."""
    first = halves[0]
    (batch, heads, _, width), (_, step, *_) = first.shape, first.stride()
    if set(map(Tensor.stride, halves)) != {(heads * step, step, width, 1)}:
        return False
    if len(starts := set(map(Tensor.storage_offset, halves))) > 1 or starts.pop() + length * width >= step:
        return False
    return min(half.untyped_storage().nbytes() for half in halves) >= batch * heads * step * first.itemsize


def _in_new_buffer(half: Tensor, length: int) -> Tensor:
    batch, heads, filled, width = half.shape
    buffer = half.new_zeros(batch, heads, length + max(_LEAST_SPARE, length // _SPARE_SHARE), width)
    return buffer[:, :, :filled].copy_(half)
