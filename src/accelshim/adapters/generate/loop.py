"""What accelshim does around transformers' `generate`, whose own loop still runs.

It decides once whether the call is ours, spares each token the checks that nothing can have made stale, and hands back
a cache that holds its tokens alone.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import GenerationMixin
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

from accelshim._torch_private.modules import hooks
from accelshim.adapters.compat import transformers as compat
from accelshim.adapters.generate import gate, host
from accelshim.adapters.generate.cache import room
from accelshim.adapters.generate.cache.beams import BEAMS, Beams
from accelshim.adapters.generate.cache.layers import parts_of
from accelshim.adapters.generate.decoder import Decoder
from accelshim.adapters.stock import is_stock, is_wholly_stock
from accelshim.base.unchanged import modules_may_change, modules_unchanged
from accelshim.dispatch.intercept import handler_of
from accelshim.dispatch.model_call import ALL_EAGER, run_eager

_SIGNATURE = inspect.signature(GenerationMixin.generate)
_LIBRARIES = (
    *("transformers.", "torch.", "peft.", "kernels.", "bitsandbytes.", "accelshim."),
    *("huggingface_hub.", "tokenizers.", "typing_extensions."),
)


def generate(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if ALL_EAGER.value or (decoder := handler_of(model, Decoder)) is None:
        return original(model, *args, **kwargs)
    _, *named = _SIGNATURE.bind(model, *args, **kwargs).arguments.items()
    arguments = dict(named)
    loose = arguments.pop("kwargs", {})
    config = compat.call_config(model, arguments.get("generation_config"), loose)
    arguments.update(loose)
    state = decoder.state
    if reason := gate.why_not_generate(model, config, arguments) or gate.why_not_model(model, state.compiler.options):
        return run_eager(state, f"{decoder.where}.generate", reason, lambda: original(model, **arguments))
    is_closed, result = not _runs_user_code(model, arguments), None
    beams = Beams() if is_closed and (config.num_beams or 1) > 1 and _has_no_user_code(model) else None
    drafts = bool(config.prompt_lookup_num_tokens) or arguments.get("assistant_model") is not None
    guards = modules_unchanged() if is_closed else modules_may_change()
    try:
        with gate.SERVED.set_to(model), gate.DRAFTS.set_to(drafts), BEAMS.set_to(beams), guards:
            return (result := host.generate_on_host(original, model, arguments))
    except IndexError as error:
        _name_wrong_token(error, model, arguments)
        raise
    finally:
        # An assistant is called again for each draft. On a device that builds for each shape, a copy is a build.
        if not config.is_assistant and host.host_for(model.device) == model.device:
            for holder in (arguments, result if isinstance(result, Mapping) else {}):
                _compact(gate.cache_among(holder))


def auto_compiles(original: Callable[..., bool], model: Any, model_kwargs: Any, generation_config: Any) -> bool:
    """Wraps transformers' own decision to compile a step. `generation_config` is the call's own copy."""
    if gate.SERVED.value is model and not ALL_EAGER.value:
        return False
    is_ours = handler_of(model, Decoder) is not None and model.device.type not in compat.SELF_COMPILING_DEVICES
    if is_ours and gate.is_own_config(generation_config.compile_config):  # which transformers would ignore here
        generation_config.compile_config = copy.copy(generation_config.compile_config)
        compat.compile_on_any_device(generation_config.compile_config)
    return original(model, model_kwargs, generation_config)


def _compact(cache: Any) -> None:
    for part in parts_of(cache):
        if type(part) is DynamicCache:
            for layer in part.layers:
                room.compact(vars(layer))


def _name_wrong_token(error: IndexError, model: Any, arguments: Mapping[str, Any]) -> None:
    """Neither torch's message nor a compiled region's says which index it was."""
    with contextlib.suppress(AttributeError, NotImplementedError):
        size = len(model.get_input_embeddings().weight)
        for ids in map(arguments.get, ("inputs", "input_ids", "decoder_input_ids")):
            if isinstance(ids, torch.Tensor) and not ids.is_floating_point():
                for wrong in ids[(ids < 0) | (ids >= size)][:1].tolist():
                    error.args = (
                        f"{error}. The input has the token id {wrong}, and the model the ids 0 to {size - 1}.",
                    )


def _runs_user_code(model: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether anything between two tokens could change the model or its cache."""
    if any(
        arguments.get(name) is not None for name in ("prefix_allowed_tokens_fn", "assistant_model", "custom_generate")
    ):
        return True
    parts = [*(arguments.get("logits_processor") or ()), *(arguments.get("stopping_criteria") or ())]
    for part in parts:
        parts += part if isinstance(part, list) else ()  # a list of them is one too
    parts += [model, *filter(None, [arguments.get("streamer")])]
    return bool(hooks(model)) or not all(is_wholly_stock(part, _LIBRARIES) for part in parts)


def _has_no_user_code(model: Any) -> bool:
    """In the model's modules, nor in the classes of cache whose reordering `Beams` takes over."""
    caches = map(object.__new__, (DynamicCache, DynamicLayer, EncoderDecoderCache))
    return all(is_wholly_stock(cache, _LIBRARIES) for cache in caches) and all(
        "forward" not in vars(part)
        and is_stock(part, "forward", _LIBRARIES)
        and all(map(compat.is_recording_hook, hooks(part)))
        for part in model.modules()
    )
