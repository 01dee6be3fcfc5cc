"""Tracing a model's own code with each block's call left opaque."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.cache_utils import DynamicCache, EncoderDecoderCache, StaticCache
from transformers.utils import ModelOutput

from accelshim._torch_private import capture as private
from accelshim._torch_private.modules import tree_map
from accelshim.adapters.compat.transformers import active_collector
from accelshim.adapters.generate.blocks import LAYERS, CacheDispatcher, CacheRegion
from accelshim.adapters.generate.cache.layers import parts_of
from accelshim.adapters.generate.cache.traced import Mirror, Sealed, cache_of
from accelshim.adapters.generate.step.sites import CacheLayers, Holder, Site, block_result, own_layer, stand_in
from accelshim.base.errors import CompileError
from accelshim.base.tensors import tensors_in
from accelshim.compiler.capture import dynamo
from accelshim.compiler.capture.variables import Variables
from accelshim.compiler.executor import Compiled
from accelshim.compiler.program import Sym
from accelshim.compiler.program.expression import evaluate
from accelshim.compiler.program.sizes import hint
from accelshim.dispatch import torch_state
from accelshim.dispatch.dispatcher import Call, Match
from accelshim.dispatch.guard_checker import GuardFunction
from accelshim.dispatch.intercept import handler_of
from accelshim.dispatch.model_state import ModelState

_TOKENS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds")


def new_tokens(args: Any, kwargs: dict[str, Any]) -> int:
    """How many a call of the model brings, or 0 if that is not plain."""
    tokens = next((kwargs[name] for name in _TOKENS if kwargs.get(name) is not None), args[0] if args else None)
    return tokens.shape[1] if isinstance(tokens, Tensor) and tokens.ndim > 1 else 0


def glue_call(model: Any, args: Any, kwargs: dict[str, Any], name: str, held: CacheLayers, place: Any) -> Call:
    """The call that `run_glue` takes. `name` is the cache's keyword. Inputs are moved to `place`, if one is given."""
    given = {
        "name": name,
        "place": place,
        "kinds": list(map(type, parts_of(held.cache))),
        "numbers": [layers.numbers for layers in held.kinds],
        "descriptions": [layers.description for layers in held.kinds],
    }
    # `generate` hands on the tokenizer that it was given for `stop_strings`.
    kept = {key: value for key, value in kwargs.items() if not isinstance(value, PreTrainedTokenizerBase)}
    return Call(model, args, {**kept, name: None, LAYERS: given})


def run_glue(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What is traced. It returns what `model_output` takes."""
    kwargs = dict(kwargs)
    given = kwargs.pop(LAYERS)
    if given["place"] is not None:
        args = [_moved(value, given["place"]) for value in args]
        kwargs = {name: _moved(value, given["place"]) for name, value in kwargs.items()}
    cache, mirrors = _glue_cache(given, new_tokens(args, kwargs))
    output = model.forward(*args, **{**kwargs, given["name"]: cache})
    if not isinstance(output, ModelOutput) or any(mirror.changes() for mirror in mirrors):
        raise NotImplementedError("it returns a tuple, or the code between its blocks writes to the cache")
    fields = {name: value for name, value in output.items() if value is not cache}
    return type(output).__module__, type(output).__qualname__, fields, [name for name in output if name not in fields]


def model_output(result: Any, cache: Any) -> ModelOutput:
    """A program returns only tensors, in plain containers. This makes the model's own kind of output of them."""
    module, name, fields, of_cache = result
    return getattr(sys.modules[module], name)(**fields, **dict.fromkeys(of_cache, cache))


def _moved(value: Any, place: torch.device) -> Any:
    return value.to(place) if isinstance(value, Tensor) else value


class _GlueCache(Holder, Sealed):
    descriptions: dict[int, Any]

    def hand_over(self, number: int) -> Any:
        """Called for each block. Its writes leave no mark here, so any later question to the cache must fail."""
        if active_collector.get():
            raise NotImplementedError("hooks on its blocks collect their outputs")
        for part in (
            (self.self_attention_cache, self.cross_attention_cache) if isinstance(self, _GlueCachePair) else (self,)
        ):
            part.layers = None
        return self.descriptions[number]


class _GlueDynamicCache(_GlueCache, DynamicCache):
    pass


class _GlueStaticCache(_GlueCache, StaticCache):
    pass


class _GlueCachePair(_GlueCache, EncoderDecoderCache):
    pass


def _glue_cache(given: dict[str, Any], added: int) -> tuple[Any, list[Mirror]]:
    """Only the first layer of each kind has its tensors, since those of the others hold other values."""
    layers, descriptions, mirrors = {}, {}, []
    for numbers, description in zip(given["numbers"], given["descriptions"], strict=True):
        first, others = (
            [Mirror(shown(layer), added) for layer in description["layers"]] for shown in (_as_it_is, _no_tensors)
        )
        mirrors += first + others
        for number in numbers:
            layers[number], descriptions[number] = first if number == numbers[0] else others, description
    parts = []
    for index, kind in enumerate(given["kinds"]):
        in_order = [layers[number][index].layer for number in range(len(layers))]
        glue_kind = _GlueDynamicCache if kind is DynamicCache else _GlueStaticCache
        parts.append(
            cache_of(glue_kind, layers=in_order, descriptions=descriptions if len(given["kinds"]) == 1 else None)
        )
    if len(parts) == 1:
        return parts[0], mirrors
    own, cross = parts
    return cache_of(
        _GlueCachePair, self_attention_cache=own, cross_attention_cache=cross, descriptions=descriptions
    ), mirrors


def _as_it_is(layer: dict[str, Any]) -> dict[str, Any]:
    return {**layer, "replaces": False}


def _no_tensors(layer: dict[str, Any]) -> dict[str, Any]:
    state = {name: value for name, value in layer["state"].items() if not list(tensors_in(value))}
    return {"kind": layer["kind"], "state": state, "room": None, "replaces": False}


class GlueDispatcher(CacheDispatcher):
    """`site` gives the site for a block's source."""

    def __init__(self, where: str, state: ModelState, site: Callable[[str], Site], for_padding: bool) -> None:
        super().__init__(where, state, run_glue, for_padding)
        self._site = site
        self._held: CacheLayers | None = None

    def find_with(self, call: Call, held: CacheLayers) -> Match:
        """`held` are the layers of the call's cache, on which a new trace has its blocks traced."""
        if (match := self.find_used(call)) is not None:
            return match
        with dynamo.tracing():
            try:
                self._held = held
                return self.find(call)
            finally:
                self._held = None

    def _may_fix_sizes(self, call: Call) -> bool:
        return False

    def _capture(self, call: Call, variables: Variables) -> tuple[dynamo.Capture, Compiled]:
        """One trace cannot run inside another. So at a new kind of block it stops, traces that, and starts again."""
        assert self._held is not None
        while True:
            blocks = _Blocks(self._site, self._held, self._place)
            try:
                with private.opaque_calls(blocks, Holder, active_collector):
                    return super()._capture(call, variables)
            except CompileError:
                if blocks.untraced is None:
                    raise
            site, of_block = blocks.untraced
            try:
                site.dispatcher.find(of_block)
            except CompileError as error:  # a condition on the block's call would mean nothing for the glue's
                raise CompileError(str(error)) from error


class _Blocks:
    """Tells the glue's trace what each block returns, from that block's own trace."""

    def __init__(self, site: Callable[[str], Site], held: CacheLayers, place: torch.device) -> None:
        self._site, self._held, self._place = site, held, place
        self._settings = torch_state.settings(place.type)
        self.untraced: tuple[Site, Call] | None = None

    def is_opaque(self, module: torch.nn.Module) -> bool:
        return handler_of(module, CacheRegion) is not None

    def key(self, module: torch.nn.Module) -> int:
        return own_layer(module, self._held.cache)

    def result(self, source: str, block: torch.nn.Module, args: Any, kwargs: Any, handed: Any) -> tuple[Any, str]:
        if torch_state.settings(self._place.type) != self._settings:
            raise CompileError("it calls a block under other settings of torch's")
        site, number, made = self._site(source), self.key(block), dict[int, Tensor]()

        def real(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return hint(leaf)
            return made.setdefault(id(leaf), stand_in(list(map(hint, leaf.shape)), leaf.dtype, self._place))

        layers = self._held.kinds[self._held.locate(number)[0]]
        call = site.call(block, number, tree_map(real, args), tree_map(real, kwargs), self._held.cache, layers)
        if (match := site.dispatcher.find_traced(call)) is None:
            self.untraced = site, call
            raise CompileError("a block is yet to be traced")
        new, labels = block_result(match, call)

        # The block's sizes in the glue's symbols: its guards fetch them from the fake tensors as from real ones.
        guards, compiled = match.trace.guards, match.compiled
        on_fakes = site.call(block, number, args, kwargs, self._held.cache, layers)
        on_fakes.kwargs[LAYERS]["descriptions"] = [handed]
        sizes = GuardFunction(guards, [], [guards.inputs[at] for at in compiled.binding.sizes.values()])(*on_fakes)
        if sizes is None or compiled.program is None:
            raise CompileError("a block takes a size from the values in a tensor")
        scope, given = dict(zip(compiled.program.symbols, sizes, strict=True)), list(tensors_in((args, kwargs)))
        fakes = {f"given {index}": fake for index, fake in enumerate(given)}
        for index, tensor in enumerate(new):
            shape = [evaluate(size.expr, scope) if isinstance(size, Sym) else size for size in tensor.shape]
            fakes[f"new {index}"] = given[0].new_empty(shape, dtype=tensor.dtype)
        return tree_map(lambda leaf: fakes.get(leaf, leaf), labels), repr(labels)
