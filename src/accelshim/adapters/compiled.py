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
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from accelshim.adapters import encoders, interception, package_fit, self_check  # `encoders` registers all the stand-ins
from accelshim.adapters.base import Adapter, Subject, Undo, subject_of
from accelshim.adapters.components import Kind, components, find_kind, inner_models, kind_of
from accelshim.adapters.diffusion.buckets import Bucketing
from accelshim.adapters.diffusion.frame_cache import FrameCacheRegion
from accelshim.adapters.mixed_adapters import limit_assignments
from accelshim.base.errors import StrictError
from accelshim.base.ledger import Ledger
from accelshim.base.options import Options
from accelshim.compiler.backend import Compiler
from accelshim.compiler.targets import warn_once
from accelshim.dispatch.intercept import compiled_by_user, intercept
from accelshim.dispatch.model import compile_regions
from accelshim.dispatch.model_state import ModelState
from accelshim.dispatch.region import Region

# Starts compiling a model. Its undo must hold neither the model nor `ModelState` strongly: either could keep the other.
Installer = Callable[[torch.nn.Module, str, ModelState], Undo]

_lock = threading.RLock()


class _Part(NamedTuple):
    where: str
    install: Installer
    is_optional: bool = False  # see `Ledger`


@dataclasses.dataclass(eq=False)
class _Claim:
    options: Options
    part: _Part
    model: weakref.ref[torch.nn.Module]


@dataclasses.dataclass
class _Installation:
    claims: list[_Claim] = dataclasses.field(default_factory=list)
    ledger: Ledger = dataclasses.field(default_factory=Ledger)
    settled: tuple[Options, bool] | None = None  # the options in force, and whether it is optional
    state: Callable[[], ModelState | None] = lambda: None
    undo: Undo = lambda: None

    def settle(self, model: torch.nn.Module) -> None:
        claim = self.claims[-1] if self.claims else None
        if claim is not None and (claim.options, claim.part.is_optional) == self.settled:
            return
        if claim is None:
            self.undo()
            del _installations[model]
            return
        where, install, is_optional = claim.part
        state = ModelState(_compiler(model, claim.options, claim.part), _identity(model))
        self.undo()
        self.settled, self.ledger, self.state = (claim.options, is_optional), state.compiler.ledger, weakref.ref(state)
        with contextlib.ExitStack() as undo:
            undo.callback(install(model, where, state))
            undo.callback(limit_assignments(state))
            self.undo = undo.pop_all().close


def _compiler(model: torch.nn.Module, options: Options, part: _Part) -> Compiler:
    if part.is_optional:
        options = dataclasses.replace(options, strict=False, precision="full")
        if options.text_encoders == "host" and "text_encoder" in part.where:  # the options were meant for the device
            options = dataclasses.replace(options, target="auto", attention="auto", package=None)
    compiler = Compiler(options, Ledger(part.where, part.is_optional))
    if part.is_optional and compiler.package is not None:  # one from an earlier release has nothing for this model
        compiler.forbidden = not package_fit.fits(compiler.package, [model])
    return compiler


_installations: weakref.WeakKeyDictionary[torch.nn.Module, _Installation] = weakref.WeakKeyDictionary()


class _Claims:
    """Those of one enabled object."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.held: list[_Claim] = []

    def update(self, wanted: dict[torch.nn.Module, _Part]) -> None:
        wanted = {model: part for model, part in wanted.items() if self._passes_self_check(model, part)}
        with _lock:
            for claim in [claim for claim in self.held if claim.model() not in wanted]:
                self.held.remove(claim)
                if (model := claim.model()) is not None:
                    _installations[model].claims.remove(claim)
                    _installations[model].settle(model)
            for model, part in wanted.items():
                if not any(claim.model() is model for claim in self.held):
                    self.held.append(_Claim(self.subject.options, part, weakref.ref(model)))
                    installation = _installations.setdefault(model, _Installation())
                    installation.claims.append(self.held[-1])
                    installation.settle(model)

    def _passes_self_check(self, model: torch.nn.Module, part: _Part) -> bool:
        install = _compile_transformers_model if find_kind(model) is Kind.TRANSFORMERS_MODEL else compile_regions
        if (reason := self_check.failure(model, install, self.subject.options)) is None:
            return True
        if self.subject.options.strict and not part.is_optional:
            raise StrictError(
                f"{part.where} cannot be compiled: {reason}. Install an earlier release, or a later accelshim."
            )
        self.subject.ledger.note(part.where, f"it runs as stock: {reason}")
        warn_once(f"{reason}. The models that this affects run as stock.")
        return False


def ledgers(obj: Any) -> list[Ledger]:
    """Those of the object's compiled models, the main one first: a pipeline's denoiser, then its image decoder."""
    found = [installation.ledger for installation in _of(obj)]
    found.sort(key=lambda ledger: -sum(list(ledger.flops.values())))
    return sorted(
        found, key=lambda ledger: (ledger.is_optional, ledger.name.endswith(".decoder") != ledger.is_optional)
    )


def not_compiled(obj: Any) -> list[str]:
    """The names of a pipeline's components of which nothing is compiled."""
    compiled = set(_models(obj))
    return [
        name for name, part in components(obj).items() if name and not any(map(compiled.__contains__, part.modules()))
    ]


def main_models(obj: Any) -> list[torch.nn.Module]:
    """The models that would be compiled, without the encoders and decoders if there are others."""
    found = _models(obj)
    main = (model for model, part in found.items() if not part.is_optional and not part.where.endswith(".decoder"))
    return list(main) or list(found)


def named_models(obj: Any) -> dict[str, torch.nn.Module]:
    """The models that would be compiled, by the names that the report gives them."""
    return {part.where: model for model, part in _models(obj).items()}


def models(obj: Any) -> list[ModelState]:
    """The compiler and the traces of each of the object's compiled models."""
    return [state for installation in _of(obj) if (state := installation.state()) is not None]


def _of(obj: Any) -> list[_Installation]:
    return [_installations[model] for model in _models(obj) if model in _installations]


def _models(obj: Any, note: Callable[[str, str], None] = lambda *_: None) -> dict[torch.nn.Module, _Part]:
    """The diffusers and transformers models in it; of an autoencoder, its encoder and its decoder."""
    found: dict[torch.nn.Module, _Part] = {}
    parts = (inner_models(module, name) or {name: module} for name, module in components(obj).items())
    for name, module in (pair for part in parts for pair in part.items()):
        where, kind = name or type(module).__name__, find_kind(module)
        if kind is not None and kind_of(obj) is Kind.HOLDER:
            where = f"{type(obj).__name__}.{name}"
        if compiled_by_user(module):
            note(where, "left alone: it has been through torch.compile")
        elif kind is Kind.TRANSFORMERS_MODEL and kind_of(obj) is Kind.DIFFUSERS_PIPELINE:
            found[module] = _Part(where, _compile_for_pipeline, is_optional=True)
        elif kind is Kind.TRANSFORMERS_MODEL:
            found[module] = _Part(where, _compile_transformers_model)
        elif kind is Kind.DIFFUSERS_MODEL and not hasattr(module, "decode"):
            found[module] = _Part(where, _compile_in_buckets)
        elif kind is Kind.DIFFUSERS_MODEL:
            halves = {half: child for half, child in module.named_children() if half.endswith(("encoder", "decoder"))}
            for half, child in halves.items():
                if compiled_by_user(child):
                    note(f"{where}.{half}", "left alone: it has been through torch.compile")
                elif half == "decoder" and not _is_video(child):
                    found[child] = _Part(f"{where}.{half}", _compile_image_decoder)
                else:
                    found[child] = _Part(f"{where}.{half}", _compile_with_frame_cache, is_optional=True)
            if not halves:
                note(where, "left eager: it has no part that is named as an encoder or a decoder")
    return found


def _compile_with_frame_cache(model: torch.nn.Module, where: str, state: ModelState) -> Undo:
    return compile_regions(model, where, state, FrameCacheRegion)


def _compile_transformers_model(model: torch.nn.Module, where: str, state: ModelState) -> Undo:
    from accelshim.adapters.generate import compile_with_cache  # it imports transformers

    return compile_with_cache(model, where, state)


def _compile_for_pipeline(model: torch.nn.Module, where: str, state: ModelState) -> Undo:
    with contextlib.ExitStack() as undo:
        undo.callback(_compile_transformers_model(model, where, state))
        undo.callback(intercept(model, encoders.without_cache))
        return undo.pop_all().close


def _compile_image_decoder(model: torch.nn.Module, where: str, state: ModelState) -> Undo:
    return _compile_in_buckets(model, where, state, FrameCacheRegion)  # one made from a video's may keep its cache


def _compile_in_buckets(model: torch.nn.Module, where: str, state: ModelState, region: type[Region] = Region) -> Undo:
    options = state.compiler.options
    with contextlib.ExitStack() as undo:
        undo.callback(compile_regions(model, where, state, region))
        if options.batch_buckets or options.sequence_buckets:
            undo.callback(intercept(model, Bucketing(where, options, state.compiler.ledger)))
        return undo.pop_all().close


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
    if (subject := subject_of(pipeline)) is None or not subject.options.compile:
        return original(pipeline, *args, **kwargs)
    claims = subject.kept(_Claims)
    claims.update(_models(pipeline, subject.ledger.note))  # a component may have been replaced
    timed = [_installations[model].ledger for claim in claims.held if (model := claim.model()) is not None]
    start = time.perf_counter() - sum(ledger.totals["seconds"] for ledger in timed)
    try:
        return _encoding(original, pipeline, *args, **kwargs)
    finally:
        outside = time.perf_counter() - sum(ledger.totals["seconds"] for ledger in timed) - start
        subject.ledger.add("seconds", max(outside, 0))


def _encoding(original: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    with encoders.IN_PIPELINE.set_to(type(pipeline).__module__.startswith("diffusers.")):
        return original(pipeline, *args, **kwargs)


def _apply(subject: Subject) -> Undo:
    obj, claims = subject.obj, subject.kept(_Claims)
    with contextlib.ExitStack() as undo:
        undo.callback(claims.update, {})
        claims.update(_models(obj, subject.ledger.note))
        if not isinstance(obj, torch.nn.Module):
            undo.callback(interception.intercept(type(obj), "__call__", _around_call))
            if inspect.isfunction(inspect.getattr_static(type(obj), "encode_prompt", None)):
                undo.callback(interception.intercept(type(obj), "encode_prompt", _encoding))
        return undo.pop_all().close


COMPILE = Adapter("compile", lambda subject: None if subject.options.compile else "compiling is off", _apply)
