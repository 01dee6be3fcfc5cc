"""What accelshim does around transformers' `generate`, whose own loop still runs.

For the length of the call, the cache is on loan to our buffers, the model is surveyed once, and on a device that builds
for each shape the growing tensors stay on the host.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from transformers import GenerationMixin

from accelshim._torch_private.modules import hooks
from accelshim.adapters.compat import transformers as compat
from accelshim.adapters.generate import encoder, gate, host
from accelshim.adapters.generate.blocks import by_blocks
from accelshim.adapters.generate.server import LOOP, Loop, Server
from accelshim.base.thread_state import PerThread
from accelshim.dispatch.dispatcher import modules_unchanged
from accelshim.dispatch.intercept import handler_of
from accelshim.dispatch.model_call import ALL_EAGER, run_eager

_SIGNATURE = inspect.signature(GenerationMixin.generate)
_declined: PerThread[Any] = PerThread(None)  # the model whose `generate` is running as stock's


def _generate(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if ALL_EAGER.value or (server := handler_of(model, Server)) is None:
        return original(model, *args, **kwargs)
    if reason := server.declines_again(model):
        with _declined.set_to(model):
            return run_eager(server.state, f"{server.where}.generate", reason, lambda: original(model, *args, **kwargs))
    _, *named = _SIGNATURE.bind(model, *args, **kwargs).arguments.items()
    arguments = dict(named)
    loose = arguments.pop("kwargs", {})
    config = compat.call_config(model, arguments.get("generation_config"), loose)
    arguments.update(loose)
    route = gate.why_not_generate(model, config, arguments) or server.route(model, is_new_text=True)
    if isinstance(route, str):
        with _declined.set_to(model):
            return run_eager(server.state, f"{server.where}.generate", route, lambda: original(model, **arguments))
    gate.check_token_ids(model, arguments)
    outer, current = LOOP.value, Loop(model, server, route, config, arguments)
    with contextlib.ExitStack() as stack:
        if config.is_assistant and outer is not None:  # it is called again for each draft
            current.loans = outer.loans
        else:
            stack.callback(current.end_loans)
        stack.enter_context(LOOP.set_to(current))
        if route.is_stock and not _runs_user_code(model, arguments):
            stack.enter_context(modules_unchanged())
        result = host.generate_on_host(original, model, arguments)
        if not config.return_dict_in_generate and not config.is_assistant and gate.cache_among(arguments) is None:
            current.loans.pop(current.own_cache, None)  # nobody will read it
        return result


def _prepare_cache(
    original: Callable[..., Any],
    model: Any,
    generation_config: Any,
    model_kwargs: dict[str, Any],
    generation_mode: Any,
    batch_size: int,
    max_cache_length: int,
) -> None:
    """The arguments have transformers' names. `generation_config` is this call's own copy."""
    original(model, generation_config, model_kwargs, generation_mode, batch_size, max_cache_length)
    if (current := _loop_of(model)) is not None:
        current.begin(generation_config, model_kwargs.get(compat.CACHE), max_cache_length)
    elif _declined.value is model and _needs_opening(model, generation_config.compile_config):
        generation_config.compile_config = copy.copy(generation_config.compile_config)
        compat.compile_on_any_device(generation_config.compile_config)


def _run_encoder(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (current := _loop_of(model)) is None:
        return original(model, *args, **kwargs)
    if args:  # as earlier releases call it
        kwargs |= zip(list(inspect.signature(original).parameters)[1:], args, strict=False)
    given = kwargs.pop("inputs_tensor"), kwargs.pop("model_kwargs"), current.route.pads
    run = functools.partial(encoder.encode, original, model, *given, **kwargs)
    return current.server.model_call(run, current.is_strict)


def _run_image_encoder(original: Callable[..., Any], model: Any, keywords: dict[str, Any], /) -> Any:
    if (current := _loop_of(model)) is None or not any(name.startswith(("pixel", "image")) for name in keywords):
        return original(model, keywords)

    def run() -> Any:
        with by_blocks():  # the hooks that collect its hidden states are on its blocks, and so run as Python
            return original(model, keywords)

    return current.server.model_call(run, is_strict=False)


def _prepare_inputs(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (current := _loop_of(model)) is not None and current.is_on_host:
        return host.without_masks(original, model, *args, **kwargs)
    return original(model, *args, **kwargs)


def _needs_opening(model: Any, compile_config: Any) -> bool:
    """A CompileConfig of the user's own is honoured also on devices where transformers would ignore it."""
    return gate.is_own_config(compile_config) and model.device.type not in compat.SELF_COMPILING_DEVICES


def _loop_of(model: Any) -> Loop | None:
    current = LOOP.value
    return current if current is not None and current.model is model and not ALL_EAGER.value else None


def _runs_user_code(model: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether anything between two tokens could change the model."""
    if any(arguments.get(name) is not None for name in ("prefix_allowed_tokens_fn", "assistant_model")):
        return True
    parts = [*(arguments.get("logits_processor") or ()), *(arguments.get("stopping_criteria") or ())]
    parts += [model, *filter(None, [arguments.get("streamer")])]
    foreign = any(not type(part).__module__.startswith("transformers.") for part in parts)
    return foreign or bool(hooks(model)) or any(hasattr(part, "_prefix_allowed_tokens_fn") for part in parts)


WRAPPERS: dict[str, Any] = {
    "generate": _generate,
    "prepare_inputs_for_generation": _prepare_inputs,
    compat.PREPARE_CACHE: _prepare_cache,
    compat.RUN_ENCODER: _run_encoder,
}
if hasattr(GenerationMixin, compat.RUN_IMAGE_ENCODER):
    WRAPPERS[compat.RUN_IMAGE_ENCODER] = _run_image_encoder
