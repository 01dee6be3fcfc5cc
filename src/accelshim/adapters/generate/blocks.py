"""Running a language model block by block: equal blocks share one trace, and the code between them runs as Python.

This is how a prompt goes through the model. It costs a few milliseconds more than one program would, and saves a trace
of the whole depth for each new length.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import Cache
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils.output_capturing import _active_collector

from accelshim._torch_private.modules import call_with_hooks, children, hooks
from accelshim.adapters.generate.cache_layers import BlockCache, Layer, Pair, PassCache, WriteSlots, made_by
from accelshim.adapters.stock import is_stock
from accelshim.base.thread_state import PerThread
from accelshim.dispatch.intercept import intercept
from accelshim.dispatch.model_state import ModelState
from accelshim.dispatch.region import ALL_EAGER, Region

_VARYING = (r"L\['(kw)?args'\]",)
_STOCK = ("transformers.", "torch.", "peft.", "kernels.")  # transformers wraps some of its layers with the last


_by_blocks = PerThread(False)


@contextlib.contextmanager
def by_blocks() -> Iterator[None]:
    """Compile the blocks that are called in here, and no other region. Within `ALL_EAGER`, compile nothing."""
    with _by_blocks.set_to(not ALL_EAGER.value), ALL_EAGER.set_to(True):
        yield


class Survey(NamedTuple):
    """What the modules of a model are like at the start of one `generate`."""

    layers: list[int | None]  # the cache layer of each block; None if it has none, or several
    stock: bool  # only the libraries' code runs in it, hooks on the root aside
    hooked_outside: bool  # one of the user's hooks is on a block, or on a module outside the blocks


class Blocks:
    """The blocks of one model, kept in step with it. It holds none of them strongly."""

    def __init__(self, where: str, state: ModelState) -> None:
        self.where, self.state = where, state
        self._known: weakref.WeakKeyDictionary[torch.nn.Module, tuple[_Block, Callable[[], None]]] = (
            weakref.WeakKeyDictionary()
        )
        self._lock = threading.Lock()

    def survey(self, model: torch.nn.Module) -> Survey:
        layers, stock, hooked_outside = [], _is_stock(model), False
        for module, where in _outside_blocks(model, self.where):
            stock = stock and _is_stock(module)
            hooked_outside |= _has_user_hooks(module)
            if isinstance(module, GradientCheckpointingLayer):
                parts = list(_below(module))
                stock = stock and all(_is_stock(part) and not _has_user_hooks(part) for part in parts)
                numbers = {vars(part).get("layer_idx") for part in (module, *parts)} - {None}
                layers.append(numbers.pop() if len(numbers) == 1 else None)
                self._handler(module, where).layer = layers[-1]
        return Survey(layers, stock and not hooked_outside, hooked_outside)

    def remove(self) -> None:
        for _, undo in self._known.values():
            undo()

    def _handler(self, module: torch.nn.Module, where: str) -> _Block:
        with self._lock:
            if module not in self._known:
                block = _Block(Region(where, self.state, varying=_VARYING))
                self._known[module] = block, intercept(module, block)
            return self._known[module][0]


class _Block:
    """Stands in for the calls of one block."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.layer: int | None = None

    def __call__(self, proceed: Callable[..., Any], block: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        return call_with_hooks(block, self._forward, args, kwargs) if _by_blocks.value else proceed(*args, **kwargs)

    def _forward(self, block: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        arguments = {**dict(enumerate(args)), **kwargs}
        key = next((key for key, value in arguments.items() if isinstance(value, Cache)), None)
        if key is None:
            return self.region.forward(_BlockPass(block), (args, kwargs), {})[0]
        cache = arguments[key]
        if type(cache) is not PassCache or self.layer is None or type(layer := cache.layers[self.layer]) is not Layer:
            self.region.ledger.note(self.region.where, "left eager: it has no cache layer of its own")
            return block.forward(*args, **kwargs)
        pair = None if layer.keys is None else (layer.keys, layer.values)
        step = _BlockPass(block, key, layer.is_sliding)
        output, made = self.region.forward(
            step, (*_put(args, kwargs, key, None), pair, *vars(layer.write).values()), {}
        )
        if made is not None:
            (layer.keys, layer.values), layer.made = made, True
        layer.written = True
        return output


class _BlockPass(torch.nn.Module):
    """A block, and its layer of the cache as tensors. `key` is where among its arguments the cache goes, if at all."""

    def __init__(self, block: torch.nn.Module, key: int | str | None = None, is_sliding: bool = False) -> None:
        super().__init__()
        self.block, self.key, self.is_sliding = block, key, is_sliding

    def forward(self, args: Any, kwargs: Any, pair: Pair | None = None, *write: Any) -> tuple[Any, Pair | None]:
        layer = None
        if self.key is not None:
            layer = Layer(pair, WriteSlots(*write), self.is_sliding)
            args, kwargs = _put(args, kwargs, self.key, BlockCache(layers=[layer]))
        token = _active_collector.set({})  # tells transformers' idle hooks so, in the one way that can be traced
        try:
            return self.block.forward(*args, **kwargs), made_by(layer)
        finally:
            _active_collector.reset(token)


def _put(args: tuple[Any, ...], kwargs: dict[str, Any], key: int | str, value: Any) -> tuple[Any, Any]:
    if isinstance(key, str):
        return args, {**kwargs, key: value}
    return (*args[:key], value, *args[key + 1 :]), kwargs


def _outside_blocks(module: torch.nn.Module, where: str) -> Iterator[tuple[torch.nn.Module, str]]:
    for name, child in module.named_children():
        yield child, f"{where}.{name}"
        if not isinstance(child, GradientCheckpointingLayer):
            yield from _outside_blocks(child, f"{where}.{name}")


def _below(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in children(module).values():
        if child is not None:
            yield child
            yield from _below(child)


def _is_stock(module: torch.nn.Module) -> bool:
    return "forward" not in vars(module) and is_stock(module, "forward", _STOCK)


def _has_user_hooks(module: torch.nn.Module) -> bool:
    """transformers leaves idle hooks of its own behind, once it has been asked for hidden states."""
    return any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks(module))
