"""Compiles transformers' `generate`: its own loop runs, and each call of the model in it is a compiled step.

A few methods of `GenerationMixin` are wrapped. `generate` asks the gate. `_sample`, the loop, gets a `Decoding` in
place of its cache. A call of the model that brings a `Decoding` along is then served by it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import GenerationMixin

from accelshim._torch_private.modules import hooks
from accelshim.adapters import interception
from accelshim.adapters.base import Undo
from accelshim.adapters.generate import encoder, gate, host
from accelshim.adapters.generate.decoding import Decoding, Route
from accelshim.adapters.generate.generator import Generator
from accelshim.base.thread_state import PerThread
from accelshim.dispatch.dispatcher import modules_unchanged
from accelshim.dispatch.intercept import handler_of, intercept
from accelshim.dispatch.model import compile_regions
from accelshim.dispatch.model_call import as_model_call
from accelshim.dispatch.model_state import ModelState
from accelshim.dispatch.region import ALL_EAGER

_SIGNATURE = inspect.signature(GenerationMixin.generate)


class _Approval(NamedTuple):
    model: Any
    state: ModelState
    route: Route


_approval: PerThread[_Approval | None] = PerThread(None)  # of a `generate` that passed the gate, until its loop starts


def compile_generate(model: torch.nn.Module, where: str, state: ModelState) -> Undo:
    """An `Installer` for a model that can generate. A plain call without a cache is compiled as any model's is."""
    generator = Generator(where, state)
    wrappers: dict[str, interception.Around] = {
        "generate": _generate,
        "_prepare_text_encoder_decoder_kwargs_for_generation": _encode,
        "_prepare_multimodal_encoder_kwargs_for_generation": _encode_images,
        "_sample": _sample,
        "prepare_inputs_for_generation": _prepare_inputs,
    }
    with contextlib.ExitStack() as undo:
        undo.callback(compile_regions(model, where, state))
        undo.callback(intercept(model, generator))
        undo.callback(_remove, weakref.ref(generator))
        for name, around in wrappers.items():
            undo.callback(interception.intercept(GenerationMixin, name, around))
        return undo.pop_all().close


def _remove(ref: weakref.ref[Generator]) -> None:
    if (generator := ref()) is not None:
        generator.blocks.remove()


def _generate(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if ALL_EAGER.value or (generator := handler_of(model, Generator)) is None:
        return original(model, *args, **kwargs)
    _, *named = _SIGNATURE.bind(model, *args, **kwargs).arguments.items()
    arguments = dict(named)
    loose = arguments.pop("kwargs", {})
    config, _ = model._prepare_generation_config(arguments.get("generation_config"), **loose)
    arguments.update(loose)
    if reason := gate.why_not(model, config, arguments):
        with generator.eager(".generate", reason):
            return original(model, **arguments)
    gate.check_token_ids(model, arguments)
    with _approval.set_to(_Approval(model, generator.state, generator.route(model))):
        return host.generate_on_host(original, model, arguments)


def _encode(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (approval := _approval.value) is None or approval.model is not model or args:
        return original(model, *args, **kwargs)
    given = kwargs.pop("inputs_tensor"), kwargs.pop("model_kwargs"), approval.route.pads
    return as_model_call(approval.state, functools.partial(encoder.encode, original, model, *given, **kwargs))


def _encode_images(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The encoder is asked for its hidden states, which transformers collects with hooks that cannot be traced."""
    with ALL_EAGER.set_to(ALL_EAGER.value or handler_of(model, Generator) is not None):
        return original(model, *args, **kwargs)


def _sample(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    approval, config, stock = _approval.value, kwargs.get("generation_config"), kwargs.get("cache")
    if approval is None or approval.model is not model or config is None or stock is None:
        if config is not None and handler_of(model, Generator) is not None:
            gate.leave_to_transformers(config)
        return original(model, *args, **kwargs)
    _approval.value = None
    config.disable_compile = True  # it is this call's own copy
    end = _last_length(model, args[0], kwargs)
    decoding = kwargs["cache"] = Decoding(model, approval.state, approval.route, config, stock, end)
    try:
        quiet = approval.route.pads and not _runs_user_code(model, kwargs)
        with modules_unchanged() if quiet else contextlib.nullcontext():
            result = original(model, *args, **kwargs)
    finally:
        if getattr(stock, "_is_user_defined", False):
            decoding.finish()
    if getattr(result, "cache", None) is decoding:
        result.cache = decoding.finish()
    return result


def _prepare_inputs(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(kwargs.get("cache"), Decoding):
        return host.without_masks(original, model, *args, **kwargs)
    return original(model, *args, **kwargs)


def _last_length(model: Any, ids: torch.Tensor, kwargs: dict[str, Any]) -> int:
    """The most tokens that the cache will hold. A mask covers what a cache holds already; `ids` need not."""
    config = kwargs["generation_config"]
    mask = kwargs.get("decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask")
    prompt = getattr(config, "_mask_length", None) if mask is None else mask.shape[1]
    if prompt is None:
        embeds = None if model.config.is_encoder_decoder else kwargs.get("inputs_embeds")
        prompt = int(kwargs["cache"].get_seq_length()) + (ids if embeds is None else embeds).shape[1]
    return prompt + config.max_length - ids.shape[1] - 1


def _runs_user_code(model: Any, kwargs: dict[str, Any]) -> bool:
    """Whether anything between two tokens could change the model."""
    parts = [*kwargs["logits_processor"], *kwargs["stopping_criteria"], *filter(None, [kwargs.get("streamer")])]
    foreign = any(not type(part).__module__.startswith("transformers.") for part in [model, *parts])
    return foreign or bool(hooks(model)) or any(hasattr(part, "_prefix_allowed_tokens_fn") for part in parts)
