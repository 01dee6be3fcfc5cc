"""The adapter that compiles an object's models, and what the rest of accelshim may ask about them."""

from __future__ import annotations

import contextlib
import inspect
import time
from collections.abc import Callable
from typing import Any

import torch

from accelshim.adapters import encoders, interception
from accelshim.adapters.base import Adapter, Subject, Undo, subject_of
from accelshim.adapters.claims import INSTALLATIONS, Claims
from accelshim.adapters.components import components
from accelshim.adapters.parts import Role, parts_of
from accelshim.base.ledger import Ledger
from accelshim.dispatch.model_state import ModelState


def ledgers(obj: Any) -> list[Ledger]:
    """Those of the object's compiled models: by their roles, and within a role the one with the most work first."""
    parts = parts_of(obj).items()
    found = [(part.role, INSTALLATIONS[model].ledger) for model, part in parts if model in INSTALLATIONS]
    return [ledger for _, ledger in sorted(found, key=lambda pair: (pair[0], -sum(list(pair[1].flops.values()))))]


def models(obj: Any) -> list[ModelState]:
    """The compiler and the traces of each of the object's compiled models."""
    installed = (INSTALLATIONS[model] for model in parts_of(obj) if model in INSTALLATIONS)
    return [state for installation in installed if (state := installation.state()) is not None]


def not_compiled(obj: Any) -> list[str]:
    """The names of a pipeline's components of which nothing is compiled."""
    compiled = parts_of(obj).keys()
    return [name for name, component in components(obj).items() if name and compiled.isdisjoint(component.modules())]


def main_models(obj: Any) -> list[torch.nn.Module]:
    """The models that would be compiled, without the encoders and decoders if there are others."""
    found = parts_of(obj)
    return [model for model, part in found.items() if part.role is Role.MAIN] or list(found)


def named_models(obj: Any) -> dict[str, torch.nn.Module]:
    """The models that would be compiled, by the names that the report gives them."""
    return {part.where: model for model, part in parts_of(obj).items()}


def _around_call(original: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Picks up replaced components, and records the time that the call spends outside the compiled models."""
    if (subject := subject_of(pipeline)) is None or not subject.options.compile:
        return original(pipeline, *args, **kwargs)
    claims = subject.kept(Claims)
    claims.update(parts_of(pipeline, subject.ledger.note))
    timed = [INSTALLATIONS[model].ledger for claim in claims.held if (model := claim.model()) is not None]

    def clock() -> float:  # it stands still while a model runs
        return time.perf_counter() - sum(ledger.totals["seconds"] for ledger in timed)

    start = clock()
    try:
        return _encoding(original, pipeline, *args, **kwargs)
    finally:
        subject.ledger.add("seconds", max(clock() - start, 0))


def _encoding(original: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    with encoders.IN_PIPELINE.set_to(type(pipeline).__module__.startswith("diffusers.")):
        return original(pipeline, *args, **kwargs)


def _apply(subject: Subject) -> Undo:
    obj, claims = subject.obj, subject.kept(Claims)
    with contextlib.ExitStack() as undo:
        undo.callback(claims.update, {})
        claims.update(parts_of(obj, subject.ledger.note))
        if not isinstance(obj, torch.nn.Module):
            undo.callback(interception.intercept(type(obj), "__call__", _around_call))
            if inspect.isfunction(inspect.getattr_static(type(obj), "encode_prompt", None)):
                undo.callback(interception.intercept(type(obj), "encode_prompt", _encoding))
        return undo.pop_all().close


COMPILE = Adapter("compile", lambda subject: None if subject.options.compile else "compiling is off", _apply)
