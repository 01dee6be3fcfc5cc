"""Decides how each call of a language model runs: as one program, block by block, or as stock's, with a reason."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from transformers.cache_utils import DynamicCache

from accelshim._torch_private.modules import call_with_hooks
from accelshim.adapters.compat.transformers import CACHE
from accelshim.adapters.generate import gate, host
from accelshim.adapters.generate.batching.pages import Pages
from accelshim.adapters.generate.batching.runner import PagedRunner
from accelshim.adapters.generate.cache.layers import parts_of
from accelshim.adapters.generate.step.glue import new_tokens
from accelshim.adapters.generate.step.runner import StepRunner
from accelshim.base.unchanged import modules_may_change, once_while_unchanged
from accelshim.compiler.targets.base import Target
from accelshim.dispatch import torch_state
from accelshim.dispatch.model import Entry
from accelshim.dispatch.model_call import ALL_EAGER, run_eager


class Decoder:
    """The handler for the calls of a model that can generate. `entry` makes each a call of the enabled model."""

    def __init__(self, where: str, entry: Entry) -> None:
        self.where, self.state, self._entry = where, entry.state, entry
        self._runners = {pads: StepRunner(where, entry.state, pads) for pads in (False, True)}
        self._paged = PagedRunner(where, entry.state)

    def __call__(self, proceed: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        if not self.keeps_cache(model, kwargs):
            with modules_may_change():
                return proceed(*args, **kwargs)
        return call_with_hooks(model, self.forward, args, kwargs)

    def keeps_cache(self, model: Any, kwargs: Any) -> bool:
        if ALL_EAGER.value:
            return False
        if gate.cache_name(kwargs) is not None:
            return True
        wanted = kwargs.get("use_cache")
        return getattr(model.config.get_text_config(decoder=True), "use_cache", True) if wanted is None else wanted

    def forward(self, model: Any, args: Any, kwargs: Any) -> Any:
        """`model.forward(*args, **kwargs)`, for a call that `keeps_cache`."""
        if isinstance(kwargs.get(CACHE), Pages):  # `continuous.py` has asked the gate
            return self._entry(functools.partial(self._paged.run, model), model, args, kwargs)
        reason, route = once_while_unchanged(self, self._survey, model)
        cache = gate.cache_among(kwargs)
        reason = reason or torch_state.why_eager(model, args, kwargs) or gate.why_not_outputs(kwargs)
        if reason := reason or (cache is not None and gate.why_not_cache(cache)):
            stock = functools.partial(self._entry, functools.partial(_in_python, model), model, args, kwargs)
            return run_eager(self.state, self.where, reason, stock)
        return self._entry(functools.partial(route, model), model, args, kwargs)

    def _survey(self, model: Any) -> tuple[str | None, Callable[..., Any]]:
        """Why the model is left to transformers; or else the method that runs it."""
        compiler = self.state.compiler
        if reason := gate.why_not_model(model, compiler.options):
            return reason, _in_python
        target, context = compiler.target(place := model.device)
        if compiler.takes_any_size(place):
            return None, self._at_true_size
        # A delegate with dynamic shapes takes any size too, but makes no program that could be joined.
        return None, self._padded if isinstance(target, Target) or context.device.static_shapes else _in_python

    def _at_true_size(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """One more token, or a draft, is too little work to return to Python after each block. A prompt is not."""
        name, count = gate.cache_name(kwargs), new_tokens(args, kwargs)
        if name is not None and (count == 1 or (count and gate.DRAFTS.value)) and _has_tokens(kwargs[name]):
            if step := (runner := self._runners[False]).find(model, args, kwargs, name):
                return step()
            why = runner.refusal.text
            self.state.compiler.ledger.note(self.where, f"each token runs block by block, because {why}")
        return _in_python(model, *args, **kwargs)

    def _padded(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Each new shape is a build there, so every call is one program, padded where that is proven harmless."""
        name, runner = gate.cache_name(kwargs), self._runners[True]
        if name is not None and (step := runner.find(model, *host.on_host(model, args, kwargs), name)):
            return step()
        why = "it makes its own cache" if name is None else runner.refusal.text
        if name is not None and type(parts_of(kwargs[name])[0]) is DynamicCache and _has_tokens(kwargs[name]):
            reason = f"left eager: each token would be a build, and it is not padded because {why}"
            return run_eager(self.state, self.where, reason, lambda: _in_python(model, *args, **kwargs))
        self.state.compiler.ledger.note(self.where, f"each length is a build. It is not padded because {why}")
        return _in_python(model, *args, **kwargs)


def _in_python(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The model's own code, around its regions."""
    with modules_may_change():
        return model.forward(*args, **kwargs)


def _has_tokens(cache: Any) -> bool:
    """It goes by the first layer that holds any state, and reads no tensor."""
    for layer in parts_of(cache)[0].layers:
        if hasattr(layer, "has_previous_state"):
            return any(layer.has_previous_state.values())
        if hasattr(layer, "is_sliding"):
            return layer.is_initialized
    return False
