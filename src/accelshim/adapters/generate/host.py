"""Keeping what grows from token to token on the host, for a device that builds anew for each shape."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from accelshim._torch_private.modules import tree_map
from accelshim.adapters.generate.gate import SERVED
from accelshim.devices import get_device

_MASKS = ("attention_mask", "decoder_attention_mask")
_GROWING = ("inputs", "input_ids", "decoder_input_ids", "inputs_embeds", "position_ids", "token_type_ids", *_MASKS)


def host_for(place: torch.device) -> torch.device:
    """Where to compute on tensors whose length varies."""
    return torch.device("cpu") if get_device(place).static_shapes else place


def generate_on_host(generate: Callable[..., Any], model: Any, arguments: Mapping[str, Any]) -> Any:
    """`generate` with its inputs on the host, and its results back where the inputs were.

    A processor or a criterion that holds tensors on the device needs the loop there, and then it stays there.
    """
    host = host_for(model.device)
    names = (*_GROWING, model.main_input_name)
    away = {name: value for name, value in arguments.items() if name in names and _is_away(value, host)}
    helpers = [*(arguments.get("logits_processor") or ()), *(arguments.get("stopping_criteria") or ())]
    if (
        host == model.device
        or not away
        or any(_is_away(value, host) for part in helpers for value in getattr(part, "__dict__", {}).values())
    ):
        return generate(model, **arguments)
    origin = next(iter(away.values())).device
    result = generate(model, **{**arguments, **{name: value.to(host) for name, value in away.items()}})
    if isinstance(result, torch.Tensor):
        return result.to(origin)
    result.sequences = result.sequences.to(origin)
    for name in ("scores", "logits"):
        if name in result:
            result[name] = tuple(step.to(origin) for step in result[name])
    return result


def on_host(model: Any, args: Any, kwargs: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A call's arguments, with its tokens and masks on the host, where reading and padding them builds nothing."""
    host = host_for(model.device)

    def moved(value: Any) -> Any:
        return value.to(host) if _is_away(value, host) and not value.is_floating_point() else value

    return tuple(map(moved, args)), {name: moved(value) for name, value in kwargs.items()}


def to_encoder(proceed: Callable[..., Any], encoder: Any, args: Any, kwargs: Any) -> Any:
    """The handler for an encoder's calls. `generate` moves each step's inputs to the model, but not the encoder's."""
    if (model := SERVED.value) is not None and host_for(place := model.device) != place:
        args, kwargs = tree_map(lambda value: value.to(place) if _is_away(value, place) else value, (args, kwargs))
    return proceed(*args, **kwargs)


def _is_away(value: Any, place: torch.device) -> bool:
    return isinstance(value, torch.Tensor) and value.device != place
