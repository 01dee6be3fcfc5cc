"""Which models of a pipeline or a model are compiled, and how each kind is."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from accelshim.adapters import encoders  # which also registers all the stand-ins
from accelshim.adapters.base import Undo
from accelshim.adapters.components import Kind, components, find_kind, inner_models, kind_of
from accelshim.adapters.diffusion.buckets import Bucketing
from accelshim.adapters.diffusion.frame_cache import FrameCacheRegion
from accelshim.adapters.diffusion.step_caches import DenoiserRegion
from accelshim.dispatch.intercept import compiled_by_user, intercept
from accelshim.dispatch.model import compile_regions
from accelshim.dispatch.model_state import ModelState
from accelshim.dispatch.region import Region

# Starts compiling a model. Its undo must hold neither the model nor `ModelState` strongly: either could keep the other.
Installer = Callable[[torch.nn.Module, str, ModelState], Undo]


class Role(enum.IntEnum):
    """In the report's order. Only the first two follow `precision=`."""

    MAIN = enum.auto()  # a denoiser, or a model that is enabled by itself
    IMAGE_DECODER = enum.auto()
    VIDEO_DECODER = enum.auto()
    ENCODER = enum.auto()  # of a pipeline's prompt or image


class Part(NamedTuple):
    where: str
    role: Role
    install: Installer


def parts_of(obj: Any, note: Callable[[str, str], None] = lambda *_: None) -> dict[torch.nn.Module, Part]:
    """The diffusers and transformers models in it; of an autoencoder, its encoder and its decoder."""
    found: dict[torch.nn.Module, Part] = {}
    held = (inner_models(module, name) or {name: module} for name, module in components(obj).items())
    for name, module in (pair for models in held for pair in models.items()):
        where, kind = name or type(module).__name__, find_kind(module)
        if kind is not None and kind_of(obj) is Kind.HOLDER:
            where = f"{type(obj).__name__}.{name}"
        if compiled_by_user(module):
            note(where, "left alone: it has been through torch.compile")
        elif kind is Kind.TRANSFORMERS_MODEL and kind_of(obj) is Kind.DIFFUSERS_PIPELINE:
            found[module] = Part(where, Role.ENCODER, _compile_for_pipeline)
        elif kind is Kind.TRANSFORMERS_MODEL:
            found[module] = Part(where, Role.MAIN, compile_transformers_model)
        elif kind is Kind.DIFFUSERS_MODEL and not hasattr(module, "decode"):
            found[module] = Part(where, Role.MAIN, _compile_in_buckets)
        elif kind is Kind.DIFFUSERS_MODEL:
            found |= _halves(module, where, note)
    return found


def _halves(autoencoder: torch.nn.Module, where: str, note: Callable[[str, str], None]) -> dict[torch.nn.Module, Part]:
    found = {}
    halves = {name: child for name, child in autoencoder.named_children() if name.endswith(("encoder", "decoder"))}
    for name, half in halves.items():
        if compiled_by_user(half):
            note(f"{where}.{name}", "left alone: it has been through torch.compile")
        elif name == "decoder" and not any(isinstance(module, torch.nn.Conv3d) for module in half.modules()):
            found[half] = Part(f"{where}.{name}", Role.IMAGE_DECODER, _compile_image_decoder)
        else:
            role = Role.VIDEO_DECODER if name.endswith("decoder") else Role.ENCODER
            found[half] = Part(f"{where}.{name}", role, _compile_with_frame_cache)
    if not halves:
        note(where, "left eager: it has no part that is named as an encoder or a decoder")
    return found


def compile_transformers_model(model: torch.nn.Module, where: str, state: ModelState) -> Undo:
    from accelshim.adapters.generate import compile_with_cache  # it imports transformers

    return compile_with_cache(model, where, state)


def _compile_for_pipeline(model: torch.nn.Module, where: str, state: ModelState) -> Undo:
    with contextlib.ExitStack() as undo:
        undo.callback(compile_transformers_model(model, where, state))
        undo.callback(intercept(model, encoders.without_cache))
        undo.callback(intercept(model, encoders.with_both_kinds_of_mask))
        return undo.pop_all().close


def _compile_with_frame_cache(model: torch.nn.Module, where: str, state: ModelState) -> Undo:
    return compile_regions(model, where, state, FrameCacheRegion)


def _compile_image_decoder(model: torch.nn.Module, where: str, state: ModelState) -> Undo:
    return _compile_in_buckets(model, where, state, FrameCacheRegion)  # one made from a video's may keep its cache


def _compile_in_buckets(
    model: torch.nn.Module, where: str, state: ModelState, region: type[Region] = DenoiserRegion
) -> Undo:
    options = state.compiler.options
    with contextlib.ExitStack() as undo:
        undo.callback(compile_regions(model, where, state, region))
        if options.batch_buckets or options.sequence_buckets:
            undo.callback(intercept(model, Bucketing(where, options, state.compiler.ledger)))
        return undo.pop_all().close
