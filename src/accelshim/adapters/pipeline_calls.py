"""Calling a pipeline, standard or modular. A modular one has no signature to read, and returns all of its state."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from typing import Any

from accelshim.base.errors import OptionError


def is_modular(pipe: Any) -> bool:
    return any(base.__name__ == "ModularPipeline" for base in type(pipe).__mro__)


def parameters(pipe: Any) -> Mapping[str, inspect.Parameter]:
    """The keywords that the pipeline takes, with their defaults and types."""
    if not is_modular(pipe):
        return inspect.signature(pipe.__call__).parameters
    kind = inspect.Parameter.KEYWORD_ONLY
    return {
        each.name: inspect.Parameter(each.name, kind, default=each.default, annotation=each.type_hint)
        for each in pipe.blocks.inputs
        if each.name
    }


def steps_to_run(count: int, pipe: Any, call: Mapping[str, Any]) -> int:
    """The `num_inference_steps` with which this call runs `count` steps, since `strength` leaves some out.

    A modular pipeline ignores `strength` unless it has a picture.
    """
    taken = parameters(pipe).get("strength")
    if taken is None or (is_modular(pipe) and call.get("image") is None):
        return count
    return math.ceil(count / (call.get("strength", taken.default) or 1))


def results(pipe: Any, call: Mapping[str, Any]) -> Any:
    """Call the pipeline, and return its batch of pictures or videos."""
    output = pipe(**call)
    if not is_modular(pipe):
        return output[0]
    for name in ("images", "videos"):
        if (found := output.get(name)) is not None:
            return found
    raise OptionError(f"The blocks of this {type(pipe).__name__} return neither `images` nor `videos`.")


def show_progress(pipe: Any, shown: bool) -> None:
    """A modular pipeline's own method misses a loop inside another block."""
    from accelshim.adapters.compat.diffusers import live_blocks  # it imports torch, which `--help` must not wait for

    parts = [live_blocks(pipe) if is_modular(pipe) else pipe]
    while parts:
        part = parts.pop()
        parts += getattr(part, "sub_blocks", {}).values()
        if hasattr(part, "set_progress_bar_config"):
            part.set_progress_bar_config(disable=not shown)
