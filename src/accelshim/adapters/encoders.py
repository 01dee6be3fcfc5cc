"""What a transformers model needs to compile as a pipeline's text or image encoder."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from accelshim.adapters.weights.layers import is_library_code
from accelshim.base.thread_state import PerThread
from accelshim.compiler.build_queue import WARMING_UP
from accelshim.compiler.capture.stand_ins import FINDERS, StandIn

IN_PIPELINE = PerThread(False)  # the code of one of diffusers' own pipelines is what calls the encoders


def without_cache(proceed: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    """A language model fills a cache by default, which a pipeline never reads and a program cannot return."""
    if IN_PIPELINE.value and all(kwargs.get(name) is None for name in ("use_cache", "cache", "past_key_values")):
        wants = getattr(model.config.get_text_config(), "use_cache", False)
        if wants and "use_cache" in inspect.signature(model.forward).parameters:
            kwargs = {**kwargs, "use_cache": False}
    return proceed(*args, **kwargs)


def with_both_kinds_of_mask(proceed: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
    """In a warm-up. A prompt that fills its length has no padding, and the model then takes another way."""
    mask = kwargs.get("attention_mask")
    if WARMING_UP.value and isinstance(mask, torch.Tensor) and mask.ndim == 2 and mask.shape[1] > 1:
        other = torch.ones_like(mask)
        other[:, -1] = not mask.all()
        with contextlib.suppress(RuntimeError, ValueError, IndexError):  # the mask may not suit its other inputs
            proceed(*args, **{**kwargs, "attention_mask": other})
    return proceed(*args, **kwargs)


def collected(collector: Any) -> tuple[Any, ...]:
    """What the call that is running has asked transformers to record."""
    return tuple(collector.context_var.get() or ())


def _get(collector: Any, names: tuple[Any, ...]) -> Any:
    """For the recording hooks inside a block. The one for hidden states is on the block itself, and runs as Python.

    An idle hook returns at once. One that would record fails on the None, and so its module is left to Python.
    """
    return collector.global_var if collector.compiling else dict.fromkeys(names)


def _find(function: types.FunctionType, collector: Any) -> StandIn | None:
    return StandIn(_get, collected) if is_library_code(function, "transformers", "CompileableContextVar.get") else None


FINDERS["get"] = [_find]
