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
from transformers.cache_utils import Cache, EncoderDecoderCache
from transformers.modeling_layers import GradientCheckpointingLayer

from accelshim._torch_private.modules import call_with_hooks, children, hooks
from accelshim.adapters.compat.transformers import KVSharingDict, active_collector
from accelshim.adapters.generate.cache import traced_layers as traced
from accelshim.adapters.generate.cache.traced_layers import Pair, State
from accelshim.adapters.stock import is_stock
from accelshim.adapters.weights.layers import is_quantized
from accelshim.base.thread_state import PerThread
from accelshim.dispatch.intercept import intercept
from accelshim.dispatch.model_call import ALL_EAGER
from accelshim.dispatch.model_state import ModelState
from accelshim.dispatch.partition import split_block
from accelshim.dispatch.region import Region

BLOCK_VARYING = (r"L\['(kw)?args'\]",)
_LAYER_NUMBER = ("layer_idx", "layer_id")
# transformers wraps some of its layers with `kernels`. The last two have quantized layers.
_STOCK = ("transformers.", "torch.", "peft.", "kernels.", "bitsandbytes.", "accelshim.adapters.weights.")


_by_blocks = PerThread(False)


@contextlib.contextmanager
def by_blocks() -> Iterator[None]:
    """Compile the blocks that are called in here, and no other region. Within `ALL_EAGER`, compile nothing."""
    with _by_blocks.set_to(not ALL_EAGER.value), ALL_EAGER.set_to(True):
        yield


class Survey(NamedTuple):
    """What the modules of a model are like now."""

    layers: list[int]  # the cache layers that belong to one block each
    stock: bool  # only the libraries' code runs in it, hooks on the root aside
    hooked_outside: bool  # one of the user's hooks is on a block, or on a module outside the blocks


class Blocks:
    """The blocks of one model and its output head, kept in step with it. It holds only those of the last survey."""

    def __init__(self, where: str, state: ModelState) -> None:
        self.where, self.state = where, state
        self._known: weakref.WeakKeyDictionary[torch.nn.Module, tuple[_Block, Callable[[], None]]] = (
            weakref.WeakKeyDictionary()
        )
        self._passes: list[_Passes] = []
        self._lock = threading.Lock()

    def survey(self, model: Any) -> Survey:
        layers, stock, hooked_outside, head = [], _is_stock(model), False, model.get_output_embeddings()
        handlers = []
        for module, where in _outside_blocks(model, self.where):
            stock = stock and _is_stock(module)
            hooked_outside |= _has_user_hooks(module)
            if isinstance(module, GradientCheckpointingLayer):
                parts = list(_below(module))
                stock = stock and all(_is_stock(part) and not _has_user_hooks(part) for part in parts)
                handlers.append(self._handler(module, where, _Block))
                handlers[-1].layer = number = layer_number(module)
                layers += [] if number is None else [number]
            elif module is head:
                handlers.append(self._handler(module, where, _Head))
        self._passes = [handler.passes() for handler in handlers]
        return Survey(layers, stock and not hooked_outside, hooked_outside)

    def remove(self) -> None:
        for _, undo in self._known.values():
            undo()

    def _handler(self, module: torch.nn.Module, where: str, kind: type[_Block]) -> _Block:
        with self._lock:
            if module not in self._known:
                handler = kind(where, self.state)
                self._known[module] = handler, intercept(module, handler)
            return self._known[module][0]


class _Passes(dict[tuple[Any, ...], "BlockPass"]):
    """A block's passes, by their arguments. Guards are watched on one module, so each call should find the same one."""


class _Block:
    """Stands in for the calls of one block. If it cannot be compiled, its parts are."""

    def __init__(self, where: str, state: ModelState) -> None:
        self.region = Region(where, state, split=_split, varying=BLOCK_VARYING)
        self.layer: int | None = None
        self._passes: Callable[[], _Passes | None] = lambda: None

    def passes(self) -> _Passes:
        """They last while the caller keeps them. They hold the block, which holds this handler."""
        if (passes := self._passes()) is None:
            self._passes = weakref.ref(passes := _Passes())
        return passes

    def _pass(self, *arguments: Any) -> BlockPass:
        if arguments not in (passes := self.passes()):
            passes[arguments] = BlockPass(*arguments)
        return passes[arguments]

    def __call__(self, proceed: Callable[..., Any], block: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        return call_with_hooks(block, self._forward, args, kwargs) if _by_blocks.value else proceed(*args, **kwargs)

    def _forward(self, block: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        arguments = {**dict(enumerate(args)), **kwargs}
        key = next((key for key, value in arguments.items() if isinstance(value, Cache)), None)
        if key is None:
            return self.region.forward(self._pass(block), (args, kwargs), {})[0]
        cache = arguments[key]
        own = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
        if type(own) is not traced.PassCache or self.layer is None or self.layer >= len(own.layers):
            self.region.ledger.eager(self.region.where, "left eager: it has no cache layer of its own")
            return block.forward(*args, **kwargs)
        layer = own.layers[self.layer]
        extras: dict[str, Any] = {}
        attends = isinstance(layer, traced.AttentionLayer)
        if isinstance(layer, traced.RecurrentLayer | traced.IndexedLayer):
            extras["state"] = layer.state()
        if own is not cache:
            cross = cache.cross_attention_cache.layers[self.layer]
            extras["cross"] = (traced.pair_of(cross),)
        args, kwargs = _put(args, kwargs, key, None)
        shared = next((name for name, value in kwargs.items() if type(value) is KVSharingDict), None)
        if shared is not None:
            kwargs, extras["shared"] = {**kwargs, shared: dict(kwargs[shared])}, shared
        whole = self._pass(block, key, layer.is_sliding if attends else None)
        write = vars(layer.write if attends else own.write).values()
        output, pair, *made = self.region.forward(whole, (args, kwargs, traced.pair_of(layer), *write), extras)
        if attends:
            layer.written = True
            traced.adopt(layer, pair)
        if extras:
            state, cross_pair, entries = made
            if state is not None:
                layer.set_state(state)
            if own is not cache:
                traced.adopt(cross, cross_pair)
            if shared is not None:
                arguments[shared].update(entries)
        return output


class _Head(_Block):
    """The output head. For one token, eager is as good as a trace is worth, unless it would have to unpack a weight."""

    def __call__(self, proceed: Callable[..., Any], block: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        if args and args[0].ndim == 3 and (args[0].shape[1] > 1 or is_quantized(block)):
            return super().__call__(proceed, block, args, kwargs)
        return proceed(*args, **kwargs)


class BlockPass(torch.nn.Module):
    """A block, and its layer of the cache as tensors. `key` is where among its arguments the cache goes, if at all.

    Exported packages hold traces of it, so its arguments and its results can only be added to.
    """

    def __init__(self, block: torch.nn.Module, key: int | str | None = None, is_sliding: bool | None = False) -> None:
        super().__init__()
        self.block, self.key, self.is_sliding = block, key, is_sliding

    def forward(
        self,
        args: Any,
        kwargs: Any,
        pair: Pair | None = None,
        *write: Any,
        state: State | None = None,
        cross: tuple[Pair | None] | None = None,
        shared: str | None = None,
    ) -> Any:
        """Returns the block's output and what it made: buffers, a state, the encoder's keys, and keys to share.

        `shared` names the keyword in which blocks hand their keys and values on to later ones.
        """
        layer = cross_layer = None
        if self.key is not None:
            layer = traced.make_layer(pair, traced.WriteSlots(*write), self.is_sliding, state)
            cross_layer = None if cross is None else traced.CrossLayer(cross[0])
            cache = traced.BlockCache(layer) if cross_layer is None else traced.BlockCrossCache(layer, cross_layer)
            args, kwargs = _put(args, kwargs, self.key, cache)
        entries = None if shared is None else dict(kwargs[shared])
        output = self._run(args, kwargs if shared is None else {**kwargs, shared: entries})
        return output, traced.made_pair(layer), traced.made_state(layer, state), traced.made_pair(cross_layer), entries

    def _run(self, args: Any, kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            with _by_blocks.set_to(False):  # it could not be compiled, so its parts are
                return self.block.forward(*args, **kwargs)
        token = active_collector.set({})  # tells transformers' idle hooks so, in the one way that can be traced
        try:
            return self._call(args, kwargs)
        finally:
            active_collector.reset(token)

    def _call(self, args: Any, kwargs: Any) -> Any:
        return self.block.forward(*args, **kwargs)


def layer_number(block: torch.nn.Module) -> int | None:
    """The layer of the cache that the block uses, if its parts agree on one."""
    numbers = {vars(part).get(name) for part in (block, *_below(block)) for name in _LAYER_NUMBER} - {None}
    return numbers.pop() if len(numbers) == 1 else None


def _split(whole: Any) -> bool:
    return split_block(whole.block)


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
