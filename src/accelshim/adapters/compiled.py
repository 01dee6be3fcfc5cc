"""Which models of an object are compiled, and on whose behalf.

Pipelines share models, so compiling belongs to the model. Each enabled object holds a claim on it: the latest claim's
options are in force, and the model is stock again when the last claim goes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import inspect
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from accelshim.adapters import interception, weights  # noqa: F401  (importing `weights` registers its stand-ins)
from accelshim.adapters.base import Adapter, Subject, Undo, subject_of
from accelshim.adapters.components import Kind, components, find_kind, inner_models, kind_of
from accelshim.adapters.diffusion.buckets import Bucketing
from accelshim.adapters.mixed_adapters import limit_assignments
from accelshim.adapters.text_padding import TextPadding
from accelshim.base.ledger import Ledger
from accelshim.base.options import Options
from accelshim.compiler.backend import Compiler
from accelshim.dispatch.intercept import compiled_by_user, intercept
from accelshim.dispatch.model import compile_regions
from accelshim.dispatch.model_state import ModelState

# Starts compiling a model. Its undo must hold neither the model nor `ModelState` strongly: either could keep the other.
Installer = Callable[[torch.nn.Module, str, ModelState], Undo]

_lock = threading.RLock()


@dataclasses.dataclass(eq=False)
class _Claim:
    options: Options
    where: str
    install: Installer
    model: weakref.ref[torch.nn.Module]


@dataclasses.dataclass
class _Installation:
    claims: list[_Claim] = dataclasses.field(default_factory=list)
    ledger: Ledger = dataclasses.field(default_factory=Ledger)
    options: Options | None = None
    state: Callable[[], ModelState | None] = lambda: None
    undo: Undo = lambda: None

    def settle(self, model: torch.nn.Module) -> None:
        claim = self.claims[-1] if self.claims else None
        if claim is not None and claim.options == self.options:
            return
        if claim is None:
            self.undo()
            del _installations[model]
            return
        state = ModelState(Compiler(claim.options, Ledger(claim.where)), _identity(model))
        self.undo()
        self.options, self.ledger, self.state = claim.options, state.compiler.ledger, weakref.ref(state)
        with contextlib.ExitStack() as undo:
            undo.callback(claim.install(model, claim.where, state))
            undo.callback(limit_assignments(state))
            self.undo = undo.pop_all().close


_installations: weakref.WeakKeyDictionary[torch.nn.Module, _Installation] = weakref.WeakKeyDictionary()


class _Claims:
    """Those of one enabled object."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.held: list[_Claim] = []

    def update(self, wanted: dict[torch.nn.Module, tuple[str, Installer]]) -> None:
        with _lock:
            for claim in [claim for claim in self.held if claim.model() not in wanted]:
                self.held.remove(claim)
                if (model := claim.model()) is not None:
                    _installations[model].claims.remove(claim)
                    _installations[model].settle(model)
            for model, (where, install) in wanted.items():
                if not any(claim.model() is model for claim in self.held):
                    self.held.append(_Claim(self.subject.options, where, install, weakref.ref(model)))
                    installation = _installations.setdefault(model, _Installation())
                    installation.claims.append(self.held[-1])
                    installation.settle(model)


def ledgers(obj: Any) -> list[Ledger]:
    """Those of the object's compiled models, the main one first: a pipeline's denoiser, and its image decoder last."""
    found = [installation.ledger for installation in _of(obj)]
    return sorted(found, key=lambda ledger: (ledger.name.endswith(".decoder"), -sum(list(ledger.flops.values()))))


def not_compiled(obj: Any) -> list[str]:
    """The names of a pipeline's components of which nothing is compiled."""
    compiled = set(_models(obj))
    return [
        name for name, part in components(obj).items() if name and not any(map(compiled.__contains__, part.modules()))
    ]


def main_models(obj: Any) -> list[torch.nn.Module]:
    """The models that would be compiled, without the image decoders if there are others."""
    found = _models(obj)
    return [model for model, (where, _) in found.items() if not where.endswith(".decoder")] or list(found)


def models(obj: Any) -> list[ModelState]:
    """The compiler and the traces of each of the object's compiled models."""
    return [state for installation in _of(obj) if (state := installation.state()) is not None]


def _of(obj: Any) -> list[_Installation]:
    return [_installations[model] for model in _models(obj) if model in _installations]


def _models(
    obj: Any, note: Callable[[str, str], None] = lambda *_: None
) -> dict[torch.nn.Module, tuple[str, Installer]]:
    """Denoisers, conditioning models and image decoders; and a transformers model, unless it only serves a pipeline."""
    found: dict[torch.nn.Module, tuple[str, Installer]] = {}
    parts = (inner_models(module, name) or {name: module} for name, module in components(obj).items())
    for name, module in (pair for part in parts for pair in part.items()):
        where, kind = name or type(module).__name__, find_kind(module)
        if kind is not None and kind_of(obj) is Kind.HOLDER:
            where = f"{type(obj).__name__}.{name}"
        if compiled_by_user(module):
            note(where, "left alone: it has been through torch.compile")
        elif kind is Kind.TRANSFORMERS_MODEL and kind_of(obj) is not Kind.DIFFUSERS_PIPELINE:
            found[module] = where, _compile_generate if hasattr(module, "generate") else _compile_encoder
        elif kind is Kind.DIFFUSERS_MODEL and not hasattr(module, "decode"):
            found[module] = where, _compile_in_buckets
        elif kind is Kind.DIFFUSERS_MODEL:
            decoder = getattr(module, "decoder", None)
            if isinstance(decoder, torch.nn.Module) and not _is_video(decoder) and not compiled_by_user(decoder):
                found[decoder] = f"{where}.decoder", _compile_in_buckets
            else:
                note(where, "left eager: of the autoencoders, only image decoders are compiled")
    return found


def _compile_in_buckets(model: torch.nn.Module, where: str, state: ModelState) -> Undo:
    options = state.compiler.options
    with contextlib.ExitStack() as undo:
        undo.callback(compile_regions(model, where, state))
        if options.batch_buckets or options.sequence_buckets:
            undo.callback(intercept(model, Bucketing(where, options, state.compiler.ledger)))
        return undo.pop_all().close


def _compile_encoder(model: torch.nn.Module, where: str, state: ModelState) -> Undo:
    with contextlib.ExitStack() as undo:
        undo.callback(compile_regions(model, where, state))
        if next(iter(inspect.signature(model.forward).parameters), None) == "input_ids":
            undo.callback(intercept(model, TextPadding(where, state)))
        return undo.pop_all().close


def _compile_generate(model: torch.nn.Module, where: str, state: ModelState) -> Undo:
    from accelshim.adapters.generate import compile_generate  # it imports transformers

    return compile_generate(model, where, state)


def _identity(model: torch.nn.Module) -> str:
    """A digest of the class, the configuration and the shapes of the weights."""
    config = getattr(model, "config", {})
    settings = config if isinstance(config, dict) else getattr(config, "__dict__", {})
    plain = sorted((key, repr(value)) for key, value in settings.items() if isinstance(value, int | float | str))
    shapes = [tuple(weight.shape) for weight in model.parameters()]
    text = repr((type(model).__qualname__, [pair for pair in plain if "version" not in pair[0]], shapes))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_video(decoder: torch.nn.Module) -> bool:
    return any(isinstance(module, torch.nn.Conv3d) for module in decoder.modules())


def _around_call(original: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (subject := subject_of(pipeline)) is not None and subject.options.compile:
        subject.kept(_Claims).update(_models(pipeline, subject.ledger.note))  # a component may have been replaced
    return original(pipeline, *args, **kwargs)


def _apply(subject: Subject) -> Undo:
    obj, claims = subject.obj, subject.kept(_Claims)
    with contextlib.ExitStack() as undo:
        undo.callback(claims.update, {})
        claims.update(_models(obj, subject.ledger.note))
        if not isinstance(obj, torch.nn.Module):
            undo.callback(interception.intercept(type(obj), "__call__", _around_call))
        return undo.pop_all().close


COMPILE = Adapter("compile", lambda subject: None if subject.options.compile else "compiling is off", _apply)
