"""Why a region is traced again, in the user's terms: a setting, a size by its name, or a guard."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from accelshim.compiler.capture.explanations import explain, is_size, spelled_out
from accelshim.compiler.capture.guards import Change
from accelshim.dispatch.model_call import MODEL_CALL
from accelshim.dispatch.traces import Trace

Sizes = dict[str, str]  # by name, such as {"the batch size": "4"}


def sizes_of(args: Any, kwargs: Any) -> Sizes:
    """Those of the model's call that is under way, or else of these arguments of a region."""
    if (call := MODEL_CALL.value) is not None and (call.args or call.kwargs):
        args, kwargs = call.args, call.kwargs
    found: Sizes = {}
    for name, tensor in _named_tensors("an input", (args, kwargs)):
        if tensor.ndim < 2:
            continue
        if not found:
            found["the batch size"] = str(tensor.shape[0])
            label = {4: "the image size, at the model's input,", 5: "the video size, at the model's input,"}
            name = label.get(tensor.ndim, "the sequence length")
        elif name == "encoder_hidden_states":
            name = "the prompt length"
        else:
            name = f"the {'length' if tensor.ndim < 4 else 'size'} of {name}"
        found.setdefault(name, "x".join(map(str, tensor.shape[2:] if tensor.ndim > 3 else tensor.shape[1:2])))
    return found


def why_traced_again(
    previous: Trace, conditions: dict[str, str], changes: Sequence[Change], call: Any, sizes: Sizes
) -> str:
    """`call` is the module and its arguments. `sizes` are those that the region was last compiled for, if known."""
    before = {**previous.environment, **previous.settings}
    for name in conditions | before:
        was, now = (values.get(name, "as by default") for values in (before, conditions))
        if was != now and name == "accelshim's source":
            return "traced again: accelshim itself has changed, as by an upgrade"
        if was != now:
            return f"traced again: {name} was {was} and is {now}"
    if not changes:
        return "traced again: its program had left the cache"
    if all(is_size(spelled_out(previous.guards, change.guard.expr)) for change in changes):
        for name, now in sizes_of(*call[1:]).items():
            if sizes.get(name, now) != now:
                return f"traced again: {name} changed from {sizes[name]} to {now}"
    return f"traced again: {explain(previous.guards, changes, call[0])}"


def _named_tensors(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, dict | tuple | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _named_tensors(key if isinstance(key, str) else name, part)
