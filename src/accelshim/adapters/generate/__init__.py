"""Compiles a transformers model, with its cache if it keeps one. Nothing that the model sees is padded or replaced.

The path of one token:

1. `decoder.py` gets the model's call, and asks `gate.py` whether it is to be compiled.
2. `step/runner.py` describes the cache's layers (`cache/layers.py`), and gives their keys room (`cache/room.py`).
3. It checks the guards of the joined program (`step/join.py`), runs that, and assigns the results to the layers.
4. `choice/` turns the logits into the next token, and says whether to stop.

A prompt runs the model's own Python instead, with each block a region (`blocks.py`). `loop.py` wraps `generate`.
`continuous.py` and `batching/` compile the steps of continuous batching.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin
from transformers.cache_utils import Cache, DynamicLayer, EncoderDecoderCache

from accelshim.adapters import interception
from accelshim.adapters.base import Undo
from accelshim.adapters.compat.transformers import AUTO_COMPILE_GATE
from accelshim.adapters.generate import continuous, host, loop, suppression
from accelshim.adapters.generate.blocks import CacheRegion
from accelshim.adapters.generate.cache import beams, room
from accelshim.adapters.generate.choice import shortcuts
from accelshim.adapters.generate.decoder import Decoder
from accelshim.adapters.stock import are_stock
from accelshim.dispatch.intercept import handler_of, intercept
from accelshim.dispatch.model import Entry, compile_regions
from accelshim.dispatch.model_state import ModelState

_FOR_GENERATE: list[tuple[type, str, interception.Around]] = [
    (GenerationMixin, "generate", loop.generate),
    (GenerationMixin, AUTO_COMPILE_GATE, loop.auto_compiles),
    (GenerationMixin, "_sample", shortcuts.sample),
    *((kind, "reorder_cache", beams.reorder) for kind in (Cache, EncoderDecoderCache)),
    *((processor, "__call__", suppression.suppress) for processor in suppression.PROCESSORS),
]


def compile_with_cache(model: Any, where: str, state: ModelState) -> Undo:
    """An `Installer` for any transformers model."""
    with contextlib.ExitStack() as undo:
        undo.callback(compile_regions(model, where, state, CacheRegion))
        undo.callback(interception.intercept(DynamicLayer, "__getstate__", room.saved_state))
        if hasattr(model, "generate") and (entry := handler_of(model, Entry)) is not None:
            for path, part in model.named_modules(prefix=where):  # a model's `generate` may hand over to an inner one's
                if part is model or isinstance(part, GenerationMixin):
                    undo.callback(intercept(part, Decoder(path, entry)))
            if model.config.is_encoder_decoder:
                undo.callback(intercept(model.get_encoder(), host.to_encoder))
            for owner, name, around in (*_FOR_GENERATE, *continuous.interceptions()):
                if hasattr(owner, name):
                    undo.callback(interception.intercept(owner, name, around))
                else:
                    state.compiler.ledger.note(
                        f"{owner.__name__}.{name}", "it could not be wrapped: there is no such method"
                    )
            if (tuners := sys.modules.get("peft.tuners.tuners_utils")) is not None:
                undo.callback(interception.intercept(tuners.BaseTuner, "forward", _through_tuner))
        return undo.pop_all().close


def _through_tuner(original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """PEFT calls the `forward` of the model that it wraps, and so passes by the handler for the model's calls."""
    if (decoder := handler_of(tuner.model, Decoder)) is None or not decoder.keeps_cache(tuner.model, kwargs):
        return original(tuner, *args, **kwargs)
    if not are_stock([original], ("peft.",)):
        return original(tuner, *args, **kwargs)
    return decoder.forward(tuner.model, args, kwargs)
