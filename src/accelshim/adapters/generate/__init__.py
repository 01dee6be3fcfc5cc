"""Compiles transformers' `generate`: its own loop runs, and each call of the model in it is one compiled step.

Three methods of `GenerationMixin` are wrapped. `generate` asks the gate. `_sample`, the loop, gets a `Decoding` in
place of its cache. A call of the model that brings a `Decoding` along is then served by it.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationMixin

from accelshim._torch_private.modules import call_with_hooks, hooks
from accelshim.adapters import interception
from accelshim.adapters.base import Undo
from accelshim.adapters.generate import gate
from accelshim.adapters.generate.decoding import Decoding, Regions
from accelshim.compiler.capture.finder import Shared
from accelshim.compiler.capture.intercept import intercept
from accelshim.compiler.capture.region import Region
from accelshim.compiler.capture.step import all_eager, current, modules_unchanged
from accelshim.compiler.capture.tree import compile_regions


class _Generator:
    """Stands in for the calls of one language model, which alone keeps it alive."""

    def __init__(self, where: str, shared: Shared) -> None:
        self.where, self.ledger = where, shared.compiler.ledger
        self.regions = Regions(*(Region(f"{where} {name}", shared) for name in Regions._fields))

    def __call__(self, proceed: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        cache = kwargs.get("cache")
        if isinstance(cache, Decoding):
            return call_with_hooks(model, self._step, args, kwargs)
        if current.eager or (cache is None and not kwargs.get("use_cache", getattr(model.config, "use_cache", True))):
            return proceed(*args, **kwargs)
        with self.eager(self.where, "a call that fills a cache is compiled only by generate; or pass use_cache=False"):
            return proceed(*args, **kwargs)

    def _step(self, model: Any, args: Any, kwargs: Any) -> Any:
        decoding = kwargs["cache"]
        if (name := decoding.unknown_input(kwargs)) is None:
            return decoding.forward(model, args, kwargs)
        with self.eager(f"{self.where}.generate", f"it is not known how to pad {name}"):
            return model.forward(*args, **{**kwargs, "cache": decoding.finish()})

    def eager(self, where: str, reason: str) -> contextlib.AbstractContextManager[Any]:
        self.ledger.note(where, reason)
        self.ledger.add("eager_calls")
        return all_eager()


class _Thread(threading.local):
    approved: Any = None  # the model whose `generate` has passed the gate, and has not reached its loop yet


_thread = _Thread()
_generators: weakref.WeakKeyDictionary[Any, weakref.ref[_Generator]] = weakref.WeakKeyDictionary()


def compile_generate(model: torch.nn.Module, where: str, shared: Shared) -> Undo:
    """An `Installer` for a model that can generate. A plain call without a cache is compiled block by block."""
    generator = _Generator(where, shared)
    with contextlib.ExitStack() as undo:
        undo.callback(compile_regions(model, where, shared))
        undo.callback(intercept(model, generator))
        for name, around in (("generate", _generate), ("_sample", _sample)):
            undo.callback(interception.intercept(GenerationMixin, name, around))
        _generators[model] = weakref.ref(generator)  # it dies with the handler above
        return undo.pop_all().close


def _generator_of(model: Any) -> _Generator | None:
    return ref() if (ref := _generators.get(model)) is not None else None


def _generate(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (generator := _generator_of(model)) is None or current.eager:
        return original(model, *args, **kwargs)
    named = inspect.signature(GenerationMixin.generate).bind(model, *args, **kwargs).arguments
    config, others = model._prepare_generation_config(named.get("generation_config"), **named.get("kwargs", {}))
    if reason := gate.why_not(model, config, {**named, **others}):
        with generator.eager(f"{generator.where}.generate", reason):
            return original(model, *args, **kwargs)
    _thread.approved = model
    try:
        return original(model, *args, **kwargs)
    finally:
        _thread.approved = None


def _sample(original: Callable[..., Any], model: Any, input_ids: torch.Tensor, /, **kwargs: Any) -> Any:
    if _thread.approved is not model or (generator := _generator_of(model)) is None:
        return original(model, input_ids, **kwargs)
    _thread.approved = None
    config, stock = kwargs["generation_config"], kwargs["cache"]
    config.disable_compile = True  # it is the call's own copy
    embeds = kwargs.get("inputs_embeds")
    prompt = input_ids.shape[1] if embeds is None or model.config.is_encoder_decoder else embeds.shape[1]
    end = prompt + config.max_length - input_ids.shape[1] - 1
    decoding = kwargs["cache"] = Decoding(model, generator.regions, config, stock, end)
    try:
        with contextlib.nullcontext() if _runs_user_code(model, kwargs) else modules_unchanged():
            result = original(model, input_ids, **kwargs)
    finally:
        if getattr(stock, "_is_user_defined", False):
            decoding.finish()
    if getattr(result, "cache", None) is decoding:
        result.cache = decoding.finish()
    return result


def _runs_user_code(model: Any, kwargs: dict[str, Any]) -> bool:
    """Whether anything between two tokens could change the model."""
    parts = [*kwargs["logits_processor"], *kwargs["stopping_criteria"], *filter(None, [kwargs.get("streamer")])]
    foreign = any(not type(part).__module__.startswith("transformers.") for part in [model, *parts])
    return foreign or bool(hooks(model)) or any(hasattr(part, "_prefix_allowed_tokens_fn") for part in parts)
