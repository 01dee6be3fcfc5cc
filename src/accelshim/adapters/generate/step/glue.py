"""Tracing a model's own code with each block's call left opaque."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.cache_utils import DynamicCache, EncoderDecoderCache, StaticCache
from transformers.utils import ModelOutput

from accelshim._torch_private import capture as private
from accelshim.adapters.compat.transformers import active_collector
from accelshim.adapters.generate.blocks import LAYERS, CacheDispatcher
from accelshim.adapters.generate.cache.layers import parts_of
from accelshim.adapters.generate.cache.traced import Mirror, Sealed, cache_of
from accelshim.adapters.generate.step.opaque import OPAQUE_CALL, Blocks, is_block
from accelshim.adapters.generate.step.sites import CacheLayers, Holder, Site
from accelshim.base.errors import CompileError
from accelshim.base.tensors import tensors_in
from accelshim.compiler.capture import dynamo
from accelshim.compiler.capture.variables import Variables
from accelshim.compiler.executor import Compiled
from accelshim.dispatch.dispatcher import Call, Match
from accelshim.dispatch.model_state import ModelState

_POST_INIT = ModelOutput.__post_init__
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
    if any(mirror.changes() for mirror in mirrors):
        raise NotImplementedError("the code between its blocks writes to the cache")
    return plain_output(output, cache)


def plain_output(output: Any, cache: Any) -> Any:
    if not isinstance(output, ModelOutput):
        raise NotImplementedError("it returns a tuple")
    fields = {name: value for name, value in output.items() if value is not cache}
    return type(output).__module__, type(output).__qualname__, fields, [name for name in output if name not in fields]


def model_output(result: Any, cache: Any) -> ModelOutput:
    """A program returns only tensors, in plain containers. This makes the model's own kind of output of them."""
    module, name, fields, of_cache = result
    kind, values = getattr(sys.modules[module], name), fields | dict.fromkeys(of_cache, cache)
    if not module.startswith("transformers.") or kind.__post_init__ is not _POST_INIT:
        return kind(**values)
    output = kind.__new__(kind)  # the constructor does no more than this, but is slow
    vars(output).update(_blank(kind) | values)
    for field, value in vars(output).items():
        if value is not None:
            collections.OrderedDict.__setitem__(output, field, value)
    return output


@functools.cache
def _blank(kind: type) -> dict[str, None]:
    return dict.fromkeys(field.name for field in dataclasses.fields(kind))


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

    def __init__(
        self, where: str, state: ModelState, site: Callable[[str], Site], entry: dynamo.Entry, for_padding: bool
    ) -> None:
        super().__init__(where, state, entry, for_padding)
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
        """One trace cannot run inside another. So it guesses what the blocks return, and traces those afterwards.

        Failing that, it stops at each new kind of block, traces that, and starts again.
        """
        assert self._held is not None
        for attempt in itertools.count():
            blocks = Blocks(self._site, self._held, self._place, may_guess=attempt == 0)
            try:
                with private.opaque_calls(blocks, Holder, active_collector):
                    found = super()._capture(call, variables)
            except CompileError:
                if not blocks.trace_missing():
                    raise
            else:
                if blocks.guessed_right():
                    break
        _check_every_block_is_kept(*found)
        return found


def _check_every_block_is_kept(captured: dynamo.Capture, compiled: Compiled) -> None:
    """A call whose new tensors nothing reads is dropped as dead code, though it writes to the cache."""
    assert compiled.program is not None
    traced = sum(str(node.target) == OPAQUE_CALL for node in captured.graph.graph.nodes)
    if sum(map(is_block, compiled.program.ops)) != traced:
        raise CompileError("a block returns its argument, or its result is not used")
