"""The real layers of a cache: described as a trace's arguments, and assigned to from its results."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import EncoderDecoderCache

from accelshim.adapters.generate.cache import room

_LAYOUT = operator.attrgetter("shape", "dtype", "device")


def parts_of(cache: Any) -> tuple[Any, ...]:
    """The cache for self-attention, and the one for cross-attention if there is one."""
    is_pair = type(cache) is EncoderDecoderCache
    return (cache.self_attention_cache, cache.cross_attention_cache) if is_pair else (cache,)


class UnlikeError(Exception):
    """Layers that were to share a trace differ in more than their tensors' contents."""


class Column(list[Tensor]):
    """The same tensor of several layers. It has the two methods with which a `Binding` makes views of its results."""

    def storage_offset(self) -> int:
        return int(self[0].storage_offset())

    def as_strided(self, *layout: Any) -> Column:
        return Column(tensor.as_strided(*layout) for tensor in self)


class Stepped(NamedTuple):
    """Some like layers, and the keys and values that a step has left in the first of them, if those can grow."""

    numbers: Sequence[int]
    tensors: dict[str, weakref.ref[Tensor]]


class Layers:
    """The layers with these `numbers`, which must be alike, so that the first can stand for all in a trace.

    `description` is that first one, as plain containers. `columns` has, by the id of each tensor in it, the same tensor
    of every layer. With `added`, keys and values that can grow are given room for that many tokens. With `replaces`, a
    static layer gets new keys and values where its own code would write to the old ones. `stepped` is given if one
    step has just changed the layers alike, with only stock code run since. Then they are not compared.
    """

    def __init__(
        self, cache: Any, numbers: Sequence[int], added: int, replaces: bool = False, stepped: Stepped | None = None
    ) -> None:
        self.added, self._replaces = added, replaces
        self._compares = len(numbers) > 1 and stepped is None
        self._stepped = stepped
        self.numbers, self.columns = numbers, dict[int, list[Tensor]]()
        self._caches, self._is_updated = parts_of(cache), getattr(cache, "is_updated", {})
        self._layers = [_layers(part, numbers) for part in self._caches]
        flags = list(map(self._is_updated.get, numbers))
        self._gather(flags)
        # The encoder's keys do not grow.
        described = [self._describe(layers, added * (index == 0)) for index, layers in enumerate(self._layers)]
        self.description: dict[str, Any] = {"layers": described, "is_updated": flags[0]}

    def assign(self, changes: dict[str, Any], rows: Sequence[int] = (0,)) -> None:
        """Make the assignments of `traced.Mirror.changes` to some of the layers. A `Column` has a value for each."""
        for cache, layers, assignments in zip(self._caches, self._layers, changes["layers"], strict=True):
            for name, key, kind, value in assignments:
                value = torch.device(value) if kind == "device" else getattr(torch, value) if kind == "dtype" else value
                for row, own in zip(rows, value if type(value) is Column else [value] * len(rows), strict=True):
                    if key is None:
                        layers[row].__dict__[name] = own
                    else:
                        layers[row].__dict__[name][key] = own
            if assignments and (number := self.numbers[rows[0]]) >= len(cache.layers):
                cache.layers += [*(_layer(cache, skipped) for skipped in range(len(cache.layers), number)), layers[0]]
        if changes["is_updated"] != self.description["is_updated"]:
            self._is_updated.update((self.numbers[row], changes["is_updated"]) for row in rows)

    def stepped(self) -> Stepped:
        """Call it once a step has assigned to all the layers."""
        state = vars(self._layers[0][0]) if self.description["layers"][0]["room"] else {}
        return Stepped(
            self.numbers, {name: weakref.ref(state[name]) for name in room.HALVES if state.get(name) is not None}
        )

    def _describe(self, layers: list[Any], added: int) -> dict[str, Any]:
        states: list[Any] = list(map(vars, layers))
        if self._compares:
            self._gather([(type(layer), len(vars(layer))) for layer in layers])
        rooms = None
        if added and room.can_grow(layers[0]):
            rooms = [self._grow(states, name, added) for name in room.HALVES]
        state = {name: value for name, value in states[0].items() if not (rooms and name in room.HALVES)}
        for name, value in state.items():
            if self._compares or isinstance(value, Tensor | dict):
                self._gather([each.get(name, UnlikeError) for each in states])
        return {"kind": type(layers[0]), "state": state, "room": rooms, "replaces": self._replaces}

    def _grow(self, states: list[dict[str, Any]], name: str, added: int) -> Tensor:
        if self._compares and not _are_alike([state[name] for state in states], _LAYOUT):
            raise UnlikeError
        left = self._stepped and self._stepped.tensors.get(name)  # beam search puts others in their place
        rooms = room.grown(states, name, added, left is not None and left() is states[0][name])
        self.columns[id(rooms[0])] = rooms
        return rooms[0]

    def _gather(self, values: list[Any]) -> None:
        """`values` are one attribute of each layer."""
        first = values[0]
        if isinstance(first, Tensor):
            if self._compares and not _are_alike(values, _LAYOUT, Tensor.stride, Tensor.storage_offset):
                raise UnlikeError
            if not all(map(operator.is_, self.columns.setdefault(id(first), values), values)):
                raise UnlikeError  # the first layer holds one tensor under two names, and another does not
        elif isinstance(first, dict):
            if not _are_alike(values, tuple):
                raise UnlikeError
            for key in first:
                self._gather([value[key] for value in values])
        elif not _are_alike(values) or values.count(first) != len(values):
            raise UnlikeError


def kinds_of_layer(cache: Any) -> tuple[tuple[int, ...], ...]:
    """The numbers of the cache's layers, in groups that `Layers` takes."""
    kinds: dict[Hashable, list[int]] = {}
    flags = getattr(cache, "is_updated", {})
    for number, layers in enumerate(zip(*(part.layers for part in parts_of(cache)), strict=False)):
        grows = [index == 0 and room.can_grow(layer) for index, layer in enumerate(layers)]
        key = flags.get(number), *map(type, layers), *map(_signature, map(vars, layers), grows)
        kinds.setdefault(key, []).append(number)
    return tuple(map(tuple, kinds.values()))


def _signature(value: Any, grows: bool) -> Any:
    """Keys and values that can grow are moved to like buffers, so their strides do not count."""
    if isinstance(value, Tensor):
        return type(value), _LAYOUT(value), grows or (value.stride(), value.storage_offset())
    if isinstance(value, dict):
        return tuple((key, _signature(part, grows and key in room.HALVES)) for key, part in value.items())
    return type(value), value if isinstance(value, Hashable) else repr(value)


def _are_alike(values: list[Any], *properties: Any) -> bool:
    return all(_all_equal(map(get, values)) for get in (type, *properties))


def _all_equal(values: Iterable[Any]) -> bool:
    found = list(values)
    return found.count(found[0]) == len(found)


def _layers(cache: Any, numbers: Sequence[int]) -> list[Any]:
    if max(numbers) < len(cache.layers):
        return list(map(cache.layers.__getitem__, numbers))
    return [_layer(cache, number) for number in numbers]


def _layer(cache: Any, number: int) -> Any:
    """A cache that was made without a configuration gets each layer only when that is first written to."""
    return cache.layers[number] if number < len(cache.layers) else cache.layer_class_to_replicate()
