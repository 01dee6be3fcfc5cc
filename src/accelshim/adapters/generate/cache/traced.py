"""The cache as traced code sees it: transformers' own classes, on copies of the layers. All of this file is traced."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from transformers.cache_utils import Cache, DynamicCache, EncoderDecoderCache, StaticCache, StaticLayer

from accelshim._torch_private.modules import is_attribute
from accelshim.adapters.stock import is_stock

LAYER_NUMBER = ("layer_idx", "layer_id")  # the attributes in which a module keeps the number of its cache layer
_INDEX = "layer_idx"  # the parameter by which a cache's methods are told the layer


class Mirror:
    """A copy of one layer, from its part of `Layers.description`. Its room, if it has any, is for `added` tokens."""

    def __init__(self, description: dict[str, Any], added: int) -> None:
        self.room, self.before = description["room"], dict(description["state"])
        if self.room is not None:
            past = [half[:, :, : half.shape[2] - added] for half in self.room]
            self.before["keys"], self.before["values"] = [_fresh(half) for half in past]
        self.layer = object.__new__(description["kind"])
        for name, value in self.before.items():
            setattr(self.layer, name, dict(value) if type(value) is dict else value)
        if description["replaces"] and isinstance(self.layer, StaticLayer) and self.layer.is_initialized:
            self.layer.keys, self.layer.values = _fresh(self.layer.keys), _fresh(self.layer.values)
        self.appended: dict[str, tuple[Tensor, Tensor]] = {}

    def note_update(self, keys: Tensor, values: Tensor) -> None:
        """`update` has given all the tokens so far, and has left the latest of them in the layer."""
        if self.room is not None:
            self.appended = {"keys": (keys, self.layer.keys), "values": (values, self.layer.values)}

    def changes(self) -> list[tuple[str, Any, str, Any]]:
        """What was assigned: each attribute's name, the key if it is a dict, the kind of value, and the value."""
        found, state = [], vars(self.layer)
        _require_all(self.before, state)
        for name, value in state.items():
            if type(value) is dict and type(old := self.before.get(name)) is dict:
                _require_all(old, value)
                found += [_change(name, key, new) for key, new in value.items() if _differs(new, old, key)]
            elif _differs(value, self.before, name):
                found.append(_change(name, None, self._in_room(name, value)))
        return found

    def _in_room(self, name: str, value: Any) -> Any:
        """The copy into the room costs nothing: the compiler sees that the old tokens are there already."""
        if name not in self.appended or value is not self.appended[name][1]:
            return value
        whole, room = self.appended[name][0], self.room[int(name == "values")]
        if whole.shape != room.shape or whole.dtype != room.dtype:
            return value
        room.copy_(whole)
        return room if value is whole else room[:, :, room.shape[2] - value.shape[2] :]


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _require_all(before: dict[Any, Any], after: dict[Any, Any]) -> None:
    if not all(key in after for key in before):
        raise NotImplementedError("it deletes a part of a cache layer")


def _differs(new: Any, old: dict[Any, Any], key: Any) -> bool:
    if key not in old or type(new) is not type(old[key]):
        return True
    if type(new) is int:  # a count of tokens, which is compared with no guard
        return not statically_known_true(new == old[key])
    return new != old[key] if isinstance(new, (bool, str, torch.device, torch.dtype)) else new is not old[key]


def _change(name: str, key: Any, value: Any) -> tuple[str, Any, str, Any]:
    """A program's results are tensors, numbers and text."""
    if isinstance(value, torch.device):
        return name, key, "device", str(value)
    if isinstance(value, torch.dtype):
        return name, key, "dtype", str(value).removeprefix("torch.")
    if isinstance(value, (dict, list)):
        raise NotImplementedError("it gives a cache layer a new container")
    return name, key, "value", value


class Sealed:
    """A copy of a cache. Only what is assigned to its layers reaches the real one, so it takes no other assignment."""

    is_sealed = False

    def __setattr__(self, name: str, value: Any) -> None:
        if self.is_sealed and not (name == "layers" and value is None):
            raise NotImplementedError("it sets an attribute of the cache")
        object.__setattr__(self, name, value)


def cache_of(kind: type, **attributes: Any) -> Any:
    """An object of that class of cache, without the work of its constructor."""
    cache: Any = object.__new__(kind)
    plain = {"layer_class_to_replicate": None, "offloading": False} if "layers" in attributes else {}
    for name, value in {**plain, **attributes, "is_sealed": True}.items():
        setattr(cache, name, value)
    return cache


class Position:
    """What tells equal blocks apart. Dynamo guards an object's attributes only if they are read, unlike a dict's items.

    `numbers` are those of the block's layers, as text, which never becomes a symbol. `are_empty` says, of each part of
    the cache, whether it has no layers yet.
    """

    def __init__(self, numbers: str, are_empty: list[bool]) -> None:
        self.numbers, self.are_empty = numbers, are_empty


class OwnEntries:
    """Stands for a list or a dict that has an entry for each layer, of which a block gets its own.

    Equal blocks share a trace only if it reads no layer's number. So an index that is the block's own `layer_idx` is
    recognized by where it comes from, and its value is left alone. Other entries are read from `whole()`.
    """

    def __init__(self, entries: list[Any], position: Position, whole: Callable[[], Any]) -> None:
        self.entries, self.position, self.whole = entries, position, whole

    def find(self, index: Any) -> int | None:
        """Where the entry for that layer is, if it is the block's own."""
        if len(self.entries) == 1 and is_attribute(index, LAYER_NUMBER):
            return 0
        if type(index) is not int or index < 0:
            raise NotImplementedError("it asks about the cache as a whole, or counts its layers from the end")
        numbers = [int(number) for number in self.position.numbers.split()]
        return numbers.index(index) if index in numbers else None

    def __getitem__(self, index: Any) -> Any:
        position = self.find(index)
        return self.whole()[index] if position is None else self.entries[position]

    def __len__(self) -> int:
        return len(self.whole())


class _Flags(OwnEntries):
    """For `EncoderDecoderCache.is_updated`. An entry of None is one that is missing."""

    def get(self, index: Any, default: Any = None) -> Any:
        position = self.find(index)
        flag = self.whole().get(index) if position is None else self.entries[position]
        return default if flag is None else flag

    def __setitem__(self, index: Any, flag: bool) -> None:
        self.entries[self.find(index)] = flag  # type: ignore[index]


class _BlockCache(Sealed):
    """A cache that holds one block's layers. `own` has just those, and `layers` finds them by their true numbers."""

    own: Any
    layers: OwnEntries
    mirrors: list[Mirror]
    whole: Callable[[], Any]
    is_empty: Callable[[], bool]

    def __bool__(self) -> bool:
        return not self.is_empty()


def _by_position(name: str) -> Callable[..., Any]:
    """The cache's method `name`, which calls stock's own with the layer's position among the block's."""
    parameters = list(inspect.signature(getattr(Cache, name)).parameters.values())[1:]
    at = [parameter.name for parameter in parameters].index(_INDEX)
    default = None if parameters[at].default is inspect.Parameter.empty else parameters[at].default
    # Any other code may go by the layer's true number.
    stock = getattr(Cache, name) if is_stock(object.__new__(Cache), name, ("transformers.",)) else None

    def method(self: _BlockCache, *args: Any, **kwargs: Any) -> Any:
        position = self.layers.find(args[at] if len(args) > at else kwargs.get(_INDEX, default))
        if position is None:
            return getattr(self.whole(), name)(*args, **kwargs)
        if getattr(type(self.own), name) is not stock:
            raise NotImplementedError("a method of the cache has been replaced")
        if len(args) > at:
            result = getattr(self.own, name)(*args[:at], position, *args[at + 1 :], **kwargs)
        else:
            result = getattr(self.own, name)(*args, **{**kwargs, _INDEX: position})
        if name == "update":
            self.mirrors[position].note_update(*result)
        return result

    return method


for _name, _member in vars(Cache).items():
    if inspect.isfunction(_member) and _INDEX in inspect.signature(_member).parameters:
        setattr(_BlockCache, _name, _by_position(_name))


class _BlockDynamicCache(_BlockCache, DynamicCache):
    pass


class _BlockStaticCache(_BlockCache, StaticCache):
    pass


class _BlockCachePair(Sealed, EncoderDecoderCache):
    def __bool__(self) -> bool:
        return bool(self.self_attention_cache)


class BlockLayers:
    """The `cache` for one call of a block, from what `blocks.py` says of it. `whole()` is the real one, or None."""

    def __init__(self, given: dict[str, Any], whole: Callable[[], Any], added: int) -> None:
        described = given["descriptions"]
        self.mirrors = [[Mirror(layer, added) for layer in each["layers"]] for each in described]
        self.flags = _Flags([each["is_updated"] for each in described], given["position"], lambda: whole().is_updated)
        if len(given["kinds"]) == 1:
            self.cache = self._part(given, 0, whole)
            return
        own = self._part(given, 0, lambda: whole().self_attention_cache)
        cross = self._part(given, 1, lambda: whole().cross_attention_cache)
        self.cache = cache_of(
            _BlockCachePair, self_attention_cache=own, cross_attention_cache=cross, is_updated=self.flags
        )

    def changes(self) -> list[dict[str, Any]]:
        """For each of the block's layers, what `Layers.assign` takes."""
        pairs = zip(self.mirrors, self.flags.entries, strict=True)
        return [{"layers": [mirror.changes() for mirror in mirrors], "is_updated": flag} for mirrors, flag in pairs]

    def _part(self, given: dict[str, Any], index: int, whole: Callable[[], Any]) -> Any:
        kind, mirrors = given["kinds"][index], [mirrors[index] for mirrors in self.mirrors]
        layers = [mirror.layer for mirror in mirrors]
        return cache_of(
            _BlockDynamicCache if kind is DynamicCache else _BlockStaticCache,
            layers=OwnEntries(layers, given["position"], lambda: whole().layers),
            own=cache_of(kind, layers=layers),
            mirrors=mirrors,
            whole=whole,
            is_empty=lambda: given["position"].are_empty[index],
        )
