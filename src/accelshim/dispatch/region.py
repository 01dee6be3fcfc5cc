"""A region: a module whose `forward` runs as one program. Its own hooks run around that, as Python.

Each call ends in one of two ways: `run_match` runs it compiled, or it runs eager with a `Reason` on record.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from accelshim._torch_private import modules as private
from accelshim.base.errors import CompileError
from accelshim.base.reasons import Cause, Reason
from accelshim.compiler.capture import dynamo
from accelshim.compiler.executor import Loaded
from accelshim.dispatch import observe, torch_state
from accelshim.dispatch.dispatcher import Call, Dispatcher, Match, refuse_overlap
from accelshim.dispatch.failures import Streak
from accelshim.dispatch.model_call import ALL_EAGER, MODEL_CALL, record_eager, record_fallbacks, run_eager
from accelshim.dispatch.model_state import ModelState

TOO_SMALL = Reason(Cause.TOO_SMALL, "left eager: beside eager code, it is too small to gain")
_WRAPPED = Reason(Cause.WRAPPED, "a forward in it is wrapped, as by offloading or a step cache, so its parts compile")
_FEW_WEIGHTS = 2**18
_SMALL_CALL = 2**24  # operations; below this, checking the guards can cost more than our kernels gain

Finish = Callable[[Any], Any]
Split = Callable[[Call, Cause], bool]  # makes regions of the parts of a call's module, and returns whether it has any


class _Failure(NamedTuple):
    met: Reason  # as the dispatcher raised it
    told: Reason  # what that amounts to, given the module's parts
    streak: Streak


class Region:
    """`entry`, if given, is what runs in place of the module's `forward`, compiled or eager."""

    weights = _FEW_WEIGHTS  # the partition counts them if the region may be too small, which a block never is

    def __init__(
        self, where: str, state: ModelState, split: Split | None = None, entry: dynamo.Entry | None = None
    ) -> None:
        self.where, self.state, self.split = where, state, split
        self._entry = entry or (lambda module, args, kwargs: module.forward(*args, **kwargs))
        self._passes_wrapper = entry is not None  # around the module's own `forward`
        self._dispatcher = Dispatcher(where, state, entry=entry)
        self._failed: _Failure | None = None  # of the latest call
        self._trained: Callable[[], torch.Tensor | None] = lambda: None  # a weight that has needed gradients

    @staticmethod
    def is_one_block(module: torch.nn.Module) -> bool:
        """Whether a module is to be a region although it holds a list of layers."""
        return False

    def __call__(self, proceed: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        """The handler for the module's calls; see `intercept`."""
        if ALL_EAGER.value:
            return proceed(*args, **kwargs)
        if (self._failed or self.state.fallen) and (reason := self._why_not_searched(args, kwargs)):
            record_eager(self.state, self.where, reason)
            return proceed(*args, **kwargs)
        if torch.is_grad_enabled() and self._needs_gradients(module, args, kwargs):
            return run_eager(self.state, self.where, torch_state.NEEDS_GRADIENTS, lambda: proceed(*args, **kwargs))
        if text := torch_state.why_eager(module, args, kwargs):
            return run_eager(self.state, self.where, text, lambda: proceed(*args, **kwargs))
        return private.call_with_hooks(module, self.run, args, kwargs)

    def _why_not_searched(self, args: Any, kwargs: Any) -> Reason | None:
        if (failed := self._failed) is not None:
            is_thorough = (outer := MODEL_CALL.value) is not None and outer.thorough
            return failed.told if not is_thorough and failed.streak.skips(args, kwargs) else None
        streaks = list(self.state.fallen.values()) if is_small(self.weights, args, kwargs) else []
        return TOO_SMALL if any(streak.has_skipped and streak.stamp.holds() for streak in streaks) else None

    def _needs_gradients(self, module: torch.nn.Module, args: Any, kwargs: Any) -> bool:
        """Whether it plainly does. This spares `why_eager` going through the weights, which is slow."""
        if torch_state.need_gradients((self._trained(), *args, *kwargs.values())):
            return True
        if (weight := next((weight for weight in module.parameters() if weight.requires_grad), None)) is not None:
            self._trained = weakref.ref(weight)
        return weight is not None

    def run(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Find or make the trace, and run it in place of `module.forward`."""
        call = Call(module, args, kwargs)
        return self.run_as(call, call, self._dispatcher, None)

    def run_as(self, call: Call, traced: Call, dispatcher: Dispatcher, finish: Finish | None) -> Any:
        """Make `call` through a trace of `traced`, from whose result `finish` gives the call's own."""
        match, outer = None, MODEL_CALL.value
        try:
            with torch_state.outside_our_modes():
                match = dispatcher.find(traced)
                refuse_overlap(match)
                loaded = match.compiled.loaded(match.inputs, self.where, outer.queue if outer else None)
        except CompileError as error:
            reason = error.reason if match is None else Reason(Cause.THIS_CALL, str(error))
        else:
            if self._failed is not None:
                self._recover()
            if torch.is_grad_enabled() and torch_state.need_gradients(match.inputs):
                return run_eager(self.state, self.where, torch_state.NEEDS_GRADIENTS, lambda: self._entry(*call))
            return self.run_match(call, match, loaded, finish)
        return self._run_failed(call, traced, reason)

    def _recover(self) -> None:
        self._failed = None
        self.state.fallen.pop(self, None)

    def run_match(self, call: Call, match: Match, loaded: Loaded, finish: Finish | None) -> Any:
        """Run the program that was found for `call`, and count it."""
        if loaded.fallbacks:
            record_fallbacks(self.state, loaded.located_fallbacks(self.where))

        def compiled() -> Any:
            with torch_state.outside_our_modes():
                result = dynamo.fill(match.trace.result, match.compiled.run(loaded, match.inputs))
                return result if finish is None else finish(result)

        if observe.OBSERVERS:
            options, eager = self.state.compiler.options, functools.partial(self._all_eager, call.module)
            result = observe.run_observed(observe.RegionCall(self.where, *call, options, compiled, eager))
        else:
            result = compiled()
        self.state.compiler.ledger.add("compiled_calls", 1, loaded.flops)
        if (outer := MODEL_CALL.value) is not None:
            outer.compiled_regions += 1
            outer.compiled_flops += sum(loaded.flops.values())
        return result

    def _all_eager(self, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with ALL_EAGER.set_to(True):
            return self._entry(module, args, kwargs)

    def _run_failed(self, call: Call, traced: Call, met: Reason) -> Any:
        """Run the module's own code, around its parts if the failure calls for compiling those."""
        told = met if met.cause is Cause.THIS_CALL else self._split(call, met)
        # If the input is at fault, this raises the user's own error, and nothing is held against the module.
        result = self._entry(*call)
        if not met.cause.lasts:
            self._recover()
            if (outer := MODEL_CALL.value) is not None:
                outer.unusual = True
        else:
            if (failed := self._failed) is None or failed.met is not met:
                self.state.failures.remember(*traced, met)
                failed = _Failure(met, told, Streak())
            if not (told.cause.is_fallback and self.state.compiler.options.strict):  # which raises at every call
                self._failed = failed
                failed.streak.failed(*call)
                if told.cause.is_fallback:
                    self.state.fallen[self] = failed.streak
        record_eager(self.state, self.where, told)
        return result

    def _split(self, call: Call, met: Reason) -> Reason:
        """Returns what the failure amounts to, given the parts that there are."""
        traced = list(call.module.modules())[self._passes_wrapper :]
        is_wrapped = met.cause is Cause.UNSUPPORTED and any(map(_is_wrapped, traced))
        if self.split is None or not self.split(call, Cause.WRAPPED if is_wrapped else met.cause):
            return Reason(Cause.UNSUPPORTED, met.text) if met.cause is Cause.DATA_DEPENDENT_SHAPE else met
        return _WRAPPED if is_wrapped else Reason(met.cause, f"{met.text}; its parts compile instead, where they can")


def _is_wrapped(module: torch.nn.Module) -> bool:
    """A wrapper that has been removed leaves the bound method in its place."""
    forward = vars(module).get("forward")
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def is_small(weights: int, args: Any, kwargs: Any) -> bool:
    """Whether a module has too little to do with these arguments. It is reckoned as one square layer."""
    if weights >= _FEW_WEIGHTS:
        return False
    elements = sum(value.numel() for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor))
    return 2 * elements * weights**0.5 < _SMALL_CALL
