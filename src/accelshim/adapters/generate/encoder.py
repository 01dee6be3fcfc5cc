"""The encoder of a model such as T5 or Whisper: its blocks are compiled, and text is padded under its mask."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accelshim.adapters.generate import sizes
from accelshim.adapters.generate.blocks import by_blocks
from accelshim.adapters.generate.forward_pass import ENCODER_FIELD
from accelshim.adapters.generate.host import host_for


def encode(
    prepare: Callable[..., Any], model: Any, inputs: Tensor, kwargs: dict[str, Any], pads: bool, **others: Any
) -> dict[str, Any]:
    """What `prepare` gives: `kwargs` with the encoder's outputs added."""
    place, host, length = model.device, host_for(model.device), inputs.shape[1]
    given = {name: value for name, value in kwargs.items() if isinstance(value, Tensor) and "decoder" not in name}
    if pads := pads and reads_text(model) and given.keys() <= {"attention_mask"}:
        size = sizes.within_positions(sizes.beyond(length), length, model.config)
        given["attention_mask"] = sizes.padded(_mask(given.get("attention_mask"), inputs, host), 1, size)
        inputs = sizes.padded(inputs.to(host), 1, size)
    on_device = {name: value.to(place) for name, value in given.items()}
    with by_blocks():
        prepared = prepare(model, inputs_tensor=inputs.to(place), model_kwargs={**kwargs, **on_device}, **others)
    outputs = prepared["encoder_outputs"]
    if pads:
        outputs.last_hidden_state = outputs.last_hidden_state.to(host)[:, :length]
    return {**kwargs, "encoder_outputs": outputs}


def pass_inputs(model: Any, outputs: Any, mask: Tensor | None) -> dict[str, Tensor]:
    """The encoder's part of each pass of the decoder, from its `outputs` and the mask of its input."""
    place, host, hidden = model.device, host_for(model.device), outputs[0]
    further = {ENCODER_FIELD + name: value for name, value in list(outputs.items())[1:] if isinstance(value, Tensor)}
    if reads_text(model) and not further and (mask is None or mask.shape == hidden.shape[:2]):
        size = sizes.bucket(hidden.shape[1])
        hidden, mask = (sizes.padded(part, 1, size) for part in (hidden.to(host), _mask(mask, hidden, host).bool()))
    inputs = {"encoder_outputs": hidden, **({} if mask is None else {"attention_mask": mask}), **further}
    return {name: value.to(place) for name, value in inputs.items()}


def reads_text(model: Any) -> bool:
    """The others shorten their input, and do not all mask what is left of it."""
    return model.main_input_name == "input_ids"


def _mask(given: Tensor | None, sequences: Tensor, host: torch.device) -> Tensor:
    return torch.ones(sequences.shape[:2], dtype=torch.long, device=host) if given is None else given.to(host)
