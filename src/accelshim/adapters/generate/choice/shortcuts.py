"""One run of transformers' greedy or sampling loop, with quicker parts.

What is stock is decided once, as that run begins. The settings of a processor or a criterion are read at every token.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import EosTokenCriteria, LogitsProcessorList, MaxLengthCriteria, StoppingCriteriaList

from accelshim._torch_private import capture as private
from accelshim.adapters import interception
from accelshim.adapters.generate import suppression
from accelshim.adapters.generate.choice import picking, processors
from accelshim.adapters.generate.choice.picking import is_plain
from accelshim.adapters.generate.decoder import Decoder
from accelshim.adapters.generate.gate import SERVED
from accelshim.dispatch.intercept import handler_of
from accelshim.dispatch.model_call import ALL_EAGER

# What the shortcuts pass by, as functions of `torch` and as a tensor's methods.
_SKIPPED = ("argmax", "multinomial", "softmax", "sort", "topk", "cumsum", "gather", "scatter", "masked_fill", "isin")
_GENERATION = "transformers.generation."


def sample(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps the loop, within a `generate` that we serve."""
    decoder = handler_of(model, Decoder) if SERVED.value is model and not ALL_EAGER.value else None
    if decoder is None or len(args) != 1 or not is_plain(args[0], torch.int64) or private.function_mode_count():
        return original(model, *args, **kwargs)

    def note(reason: str) -> None:
        decoder.state.compiler.ledger.note(f"{decoder.where}.generate", f"choosing a token is slower, because {reason}")

    if type(original) is not FunctionType or not _is_from(original, _GENERATION) or _torch_is_patched():
        note("transformers' loop, or a function of torch that it uses, is patched")
        return original(model, *args, **kwargs)
    if getattr(kwargs.get("generation_config"), "do_sample", False) and not picking.can_draw():
        note("the kernels did not load, or cannot use this torch's generator")
    steps, criteria = kwargs.get("logits_processor", ()), kwargs.get("stopping_criteria", ())
    if _is_stock(steps, LogitsProcessorList) and all(map(_takes_two, steps)):
        kwargs["logits_processor"] = _Processors(steps)
    if _is_stock(criteria, StoppingCriteriaList) and all(
        _is_stock(each, MaxLengthCriteria, EosTokenCriteria) for each in criteria
    ):
        kwargs["stopping_criteria"] = _Criteria(criteria)
    return _with_quick_picking(original)(model, *args, **kwargs)


def _with_quick_picking(loop: FunctionType) -> FunctionType:
    """The same code, for which alone `torch.argmax` and `torch.multinomial` are ours."""
    if loop.__globals__.get("torch") is not torch:
        return loop
    quick = ModuleType("torch")
    vars(quick).update(vars(torch), argmax=picking.argmax, multinomial=picking.multinomial)
    copy = FunctionType(loop.__code__, loop.__globals__ | {"torch": quick}, None, loop.__defaults__, loop.__closure__)
    copy.__kwdefaults__ = loop.__kwdefaults__
    return copy


class _Processors(LogitsProcessorList):
    def __init__(self, steps: Any) -> None:
        super().__init__(steps)
        self._steps = [(step, _shortcut_for(step)) for step in steps]

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        is_ours = False  # whether `scores` is a dense copy that nothing else refers to
        for processor, shortcut in self._steps:
            if shortcut and not is_ours and is_plain(scores, torch.float32):
                scores, is_ours = scores.clone(memory_format=torch.contiguous_format), True
            if not (shortcut and is_ours and shortcut(processor, input_ids, scores)):
                scores, is_ours = processor(input_ids, scores), False
        return scores


class _Criteria(StoppingCriteriaList):
    """Of `MaxLengthCriteria` and `EosTokenCriteria` alone."""

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        length, ends = input_ids.shape[1], []
        for each in self:
            if type(each) is EosTokenCriteria:
                ends += each.eos_token_id.numpy(force=True).ravel().tolist()
            elif length >= each.max_length or length > (each.max_position_embeddings or length):  # it stops, or warns
                return super().__call__(input_ids, scores)
        return torch.from_numpy(np.array([token in ends for token in input_ids.select(1, -1).tolist()]))


def _shortcut_for(processor: Any) -> processors.Shortcut | None:
    if _is_stock(processor, *suppression.PROCESSORS):
        return suppression.suppress_in_place
    kind: type = type(processor)
    return processors.shortcut_for(kind) if _is_stock(processor, *processors.SHORTCUTS) else None


def _takes_two(processor: Any) -> bool:
    """transformers' list raises for one that takes more."""
    return len(inspect.signature(processor.__call__).parameters) <= 2


def _is_stock(value: Any, *kinds: type) -> bool:
    return type(value) in kinds and _is_from(type(value).__call__, _GENERATION)


def _is_from(function: Any, package: str) -> bool:
    """Whether it is that package's own function, with no wrapper but ours. A mock is not."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return _is_from(function.__wrapped__, package) if home == interception.__name__ else home.startswith(package)


def _torch_is_patched() -> bool:
    return any(type(getattr(torch, name)) is not BuiltinFunctionType or name in vars(Tensor) for name in _SKIPPED)
