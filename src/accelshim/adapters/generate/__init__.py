"""Compiles a transformers model that keeps a cache.

`server.py` stands in for the model's own forward, so every loop around it is served: `generate` in each of its modes,
PEFT's, or the user's. `loop.py` wraps `generate` only to spare those calls some work.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationMixin

from accelshim.adapters import interception
from accelshim.adapters.base import Undo
from accelshim.adapters.generate import loop, old_packages, suppression
from accelshim.adapters.generate.server import Server
from accelshim.dispatch.intercept import handler_of, intercept
from accelshim.dispatch.model import compile_regions
from accelshim.dispatch.model_state import ModelState


def compile_generate(model: torch.nn.Module, where: str, state: ModelState) -> Undo:
    """An `Installer` for a model that can generate. A call without a cache is compiled as any model's is."""
    if (package := state.compiler.package) is not None:
        old_packages.migrate(package.entries)  # type: ignore[arg-type]
    with contextlib.ExitStack() as undo:
        undo.callback(compile_regions(model, where, state))
        for path, part in model.named_modules(prefix=where):  # a model's `generate` may hand over to an inner one's
            if part is model or isinstance(part, GenerationMixin):
                server = Server(path, state)
                undo.callback(intercept(part, server))
                undo.callback(_remove, weakref.ref(server))
        for name, around in loop.WRAPPERS.items():
            if hasattr(GenerationMixin, name):
                undo.callback(interception.intercept(GenerationMixin, name, around))
            else:
                state.compiler.ledger.note(
                    f"GenerationMixin.{name}", "it could not be wrapped: there is no such method"
                )
        for processor in suppression.PROCESSORS:
            undo.callback(interception.intercept(processor, "__call__", suppression.suppress))
        if (tuners := sys.modules.get("peft.tuners.tuners_utils")) is not None:
            undo.callback(interception.intercept(tuners.BaseTuner, "forward", _through_tuner))
        return undo.pop_all().close


def _remove(ref: weakref.ref[Server]) -> None:
    if (server := ref()) is not None:
        server.blocks.remove()


def _through_tuner(original: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """PEFT calls the `forward` of the model that it wraps, and so passes by what stands in for the model's calls."""
    if (server := handler_of(tuner.model, Server)) is None or not server.keeps_cache(tuner.model, kwargs):
        return original(tuner, *args, **kwargs)
    return server.forward(tuner.model, args, kwargs)
