"""Video autoencoders whose blocks write their last frames into a list or a dict that they are given.

A program cannot do that. So a block gets a copy of its own part, and returns what it has made of it. Wan's blocks and
their like share one list, `feat_cache`, with their place in it in `feat_idx`. With their own parts, they share traces.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from accelshim.adapters.stock import is_stock
from accelshim.dispatch.dispatcher import Call
from accelshim.dispatch.model_state import ModelState
from accelshim.dispatch.region import Region, Split

_CACHE, _PLACE = "feat_cache", "feat_idx"
_UNCHANGED, _CONTAINERS = "<unchanged>", (dict, list)


class FramePass(torch.nn.Module):
    """What is traced in place of a block that keeps its frames in a list."""

    def __init__(self, block: torch.nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, entries: list[Any], arguments: dict[str, Any]) -> Any:
        """Returns the block's output, the entries as it left them, and how many of them were its own."""
        entries, place = list(entries), [0]
        return self.block.forward(**arguments, feat_cache=entries, feat_idx=place), entries, place[0]


class StatePass(FramePass):
    def forward(self, arguments: dict[str, Any]) -> Any:  # type: ignore[override]
        """Returns the block's output, and the lists and dicts among its arguments as it left them."""
        copies = _copied(arguments)
        output = self.block.forward(**copies)
        return output, {
            name: _marked(copies[name], old) for name, old in arguments.items() if isinstance(old, _CONTAINERS)
        }


def _items(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else dict(enumerate(value)) if isinstance(value, list) else {}


def _mapped(value: Any, function: Callable[[Any, Any], Any]) -> Any:
    """A list or a dict like `value`, of `function(key, item)`."""
    items = {key: function(key, item) for key, item in _items(value).items()}
    return items if isinstance(value, dict) else list(items.values())


def _copied(value: Any) -> Any:
    return _mapped(value, lambda _, item: _copied(item)) if isinstance(value, _CONTAINERS) else value


def _marked(new: Any, old: Any) -> Any:
    """With a mark in place of each tensor that is still there, which a program would return as a copy."""
    if isinstance(new, _CONTAINERS):
        return _mapped(new, lambda key, item: _marked(item, _items(old).get(key)))
    return _UNCHANGED if isinstance(new, torch.Tensor) and new is old else new


def _written(old: Any, marked: Any) -> Any:
    """The new value. A list or a dict is changed in place, since the caller holds it."""
    if not isinstance(marked, _CONTAINERS):
        return old if isinstance(marked, str) and marked == _UNCHANGED else marked
    new = _mapped(marked, lambda key, item: _written(_items(old).get(key), item))
    if type(old) is not type(new):
        return new
    old.clear()
    (old.update if isinstance(old, dict) else old.extend)(new)
    return old


def _has_dict(value: Any) -> bool:
    return type(value) is dict or (type(value) is list and any(map(_has_dict, value)))


def _may_keep_frames(part: torch.nn.Module) -> bool:
    """A causal convolution has an entry in the list, unless its window is one frame."""
    if isinstance(part, torch.nn.Conv3d):
        return part.kernel_size[0] > 1
    return isinstance(part, torch.nn.Conv2d) and type(part) is not torch.nn.Conv2d


class FrameCacheRegion(Region):
    """A region of an autoencoder. One that is given no such list or dict is like any other."""

    def __init__(self, where: str, state: ModelState, split: Split) -> None:
        super().__init__(where, state, lambda call, cause: split(_of_block(call), cause))

    def run(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict(zip(_parameters(type(module).forward), args, strict=False)) | kwargs
        has_list = type(given.get(_CACHE)) is type(given.get(_PLACE)) is list
        has_state = has_list or any(map(_has_dict, given.values()))
        if not (has_state and len(given) == len(args) + len(kwargs) and is_stock(module, "forward", ("diffusers.",))):
            return super().run(module, args, kwargs)
        if not has_list:
            output, states = super().run(StatePass(module), (given,), {})
            for name, marked in states.items():
                _written(given[name], marked)
            return output
        cache, place = given.pop(_CACHE), given.pop(_PLACE)
        own = slice(place[0], place[0] + sum(map(_may_keep_frames, module.modules())))
        output, cache[own], used = super().run(FramePass(module), (cache[own], given), {})
        place[0] += used
        return output


def _of_block(call: Call) -> Call:
    """The block's own call, given that of the pass around it."""
    return Call(call.module.block, (), call.args[-1]) if isinstance(call.module, FramePass) else call


@functools.lru_cache(maxsize=256)
def _parameters(forward: Callable[..., Any]) -> tuple[str, ...]:
    _, *named = inspect.signature(forward).parameters.values()
    return tuple(each.name for each in named if each.kind is each.POSITIONAL_OR_KEYWORD)
