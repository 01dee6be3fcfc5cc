"""A region: a module whose `forward` runs as one program. Its own hooks run around that, as Python."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from accelshim._torch_private import modules as private
from accelshim.base.errors import COMPUTES_NOTHING, DATA_DEPENDENT_SHAPE, LOOPS_OVER_A_SIZE, AccelWarning, CompileError
from accelshim.compiler.backend import ForbiddenError, located, strict_error
from accelshim.compiler.capture import dynamo
from accelshim.compiler.executor import Loaded
from accelshim.dispatch import observe, torch_state
from accelshim.dispatch.dispatcher import Call, Dispatcher, Match, refuse_overlap
from accelshim.dispatch.failures import KnownFailureError, Streak
from accelshim.dispatch.model_call import ALL_EAGER, MODEL_CALL, run_eager
from accelshim.dispatch.model_state import ModelState

_WRAPPED = "a forward in it is wrapped, as by offloading or a step cache, so its parts compile instead"
TRIAL_CALLS = 8  # that a small region of several layers runs compiled, before it may be dropped
_SMALL_CALL = 2**24  # operations; below this, checking the guards can cost more than our kernels gain

Finish = Callable[[Any], Any]


class _Failure(NamedTuple):
    reason: str
    has_parts: bool
    is_fallback: bool  # or else it is eager on purpose
    streak: Streak


class Region:
    """`split`, if given, is called before a module that cannot be compiled runs eager, to compile its parts."""

    def __init__(self, where: str, state: ModelState, split: Callable[[torch.nn.Module], bool] | None = None) -> None:
        self.where = where
        self.state = state
        self.ledger = state.compiler.ledger
        self.split = split
        self.failure: _Failure | None = None  # of the latest call
        self.may_split = False  # earlier releases compiled its parts, so a failure that leads to that is no fallback
        self.loops = False  # its latest failure was a long loop, so a shorter input may compile
        self.small_calls = 0  # in a row, that ran compiled
        self._dispatcher = Dispatcher(where, state)
        self._trained: Callable[[], torch.Tensor | None] = lambda: None  # a weight that has needed gradients

    @staticmethod
    def is_one_block(module: torch.nn.Module) -> bool:
        """Whether a module is to be a region although it holds a list of layers."""
        return False

    def __call__(self, proceed: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        """The handler for the module's calls; see `intercept`."""
        if ALL_EAGER.value:
            return proceed(*args, **kwargs)
        if (failure := self.failure) is not None and self._fails_again(failure, module, args, kwargs):
            return proceed(*args, **kwargs)
        if torch.is_grad_enabled() and self._needs_gradients(module, args, kwargs):
            return run_eager(self.state, self.where, torch_state.NEEDS_GRADIENTS, lambda: proceed(*args, **kwargs))
        if reason := torch_state.why_eager(module, args, kwargs):
            return run_eager(self.state, self.where, reason, lambda: proceed(*args, **kwargs))
        return private.call_with_hooks(module, self.run, args, kwargs)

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
            reason, lasting = str(error), match is None and not isinstance(error, ForbiddenError)
            known = isinstance(error, KnownFailureError)
        else:
            if self.may_split and loaded.fallbacks:
                return self._fall_back(call, traced, loaded.fallbacks[0][1], lasting=True, known=False)
            if self.failure is not None:
                self.failure = None
                self.state.failures.changes += 1
            if torch.is_grad_enabled() and torch_state.need_gradients(match.inputs):
                reason = torch_state.NEEDS_GRADIENTS
                return run_eager(self.state, self.where, reason, lambda: _eager(call.module, *call.args, **call.kwargs))
            return self.run_match(call, match, loaded, finish)
        return self._fall_back(call, traced, reason, lasting, known)

    def run_match(self, call: Call, match: Match, loaded: Loaded, finish: Finish | None) -> Any:
        """Run the program that was found for `call`, and count it."""
        if loaded.fallbacks:
            self._record(located(self.where, loaded.fallbacks))

        def compiled() -> Any:
            with torch_state.outside_our_modes():
                result = dynamo.fill(match.trace.result, match.compiled.run(loaded, match.inputs))
                return result if finish is None else finish(result)

        if observe.OBSERVERS:
            eager = functools.partial(_eager, call.module)
            result = observe.run_observed(
                observe.RegionCall(self.where, *call, self.state.compiler.options, compiled, eager)
            )
        else:
            result = compiled()
        self.ledger.add("compiled_calls", 1, loaded.flops)
        flops = sum(loaded.flops.values())
        self.small_calls = self.small_calls + 1 if flops < _SMALL_CALL else 0
        if (outer := MODEL_CALL.value) is not None:
            outer.compiled_regions += 1
            outer.compiled_flops += flops
        return result

    def _fall_back(self, call: Call, traced: Call, reason: str, lasting: bool, known: bool) -> Any:
        """`lasting` is false where the next call may well compile, as when only this one's inputs overlap."""
        self.loops = reason.startswith(LOOPS_OVER_A_SIZE)
        has_parts = (lasting or self.may_split) and self.split is not None and self.split(call.module)
        # If the input is at fault, this raises the user's own error, and nothing is held against the module.
        result = call.module.forward(*call.args, **call.kwargs)
        wrapped = has_parts and any("forward" in vars(part) for part in call.module.modules())
        said = _WRAPPED if wrapped else reason + "; its parts compile instead, where they can" * has_parts
        on_purpose = self.loops or (
            wrapped or reason == COMPUTES_NOTHING or (has_parts and (self.may_split or DATA_DEPENDENT_SHAPE in reason))
        )
        failure = _Failure(said, has_parts, not on_purpose, self.failure.streak if self.failure and known else Streak())
        strict, first = self.state.compiler.options.strict, not self.ledger.fallbacks
        self.failure = failure if lasting and (on_purpose or not strict) else None
        if lasting and not known:
            self.state.failures.remember(*traced, reason)
        if lasting and not self.loops:  # a streak cannot tell a long input from a short one
            failure.streak.failed(*call)
        elif (outer := MODEL_CALL.value) is not None:
            outer.unusual = True
        self._count(failure)
        if failure.is_fallback:
            self._record([(self.where, said)])
            if first and not strict and not self.ledger.is_optional:
                message = f"accelshim did not compile {self.where}: {reason}. accel_report lists any others."
                warnings.warn(message, AccelWarning, stacklevel=2)
        return result

    def _fails_again(self, failure: _Failure, module: torch.nn.Module, args: Any, kwargs: Any) -> bool:
        outer = MODEL_CALL.value
        if skips := (outer is None or not outer.thorough) and failure.streak.skips(args, kwargs):
            self._count(failure)
            if failure.streak.calls == TRIAL_CALLS and self.split is not None:
                self.split(module)  # which now drops the parts that have proved too small
        return skips

    def _count(self, failure: _Failure) -> None:
        self.ledger.eager(self.where, failure.reason, failure.is_fallback)
        if (outer := MODEL_CALL.value) is not None:
            outer.eager_regions += 1

    def _record(self, fallbacks: Sequence[tuple[str, str]]) -> None:
        for where, reason in fallbacks:
            self.ledger.fallback(where, reason)
        if self.state.compiler.options.strict:
            if (outer := MODEL_CALL.value) is None:
                raise strict_error(fallbacks)
            outer.refused += tuple(fallbacks)  # the model's call raises, with those of all its regions


def _eager(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with ALL_EAGER.set_to(True):
        return module.forward(*args, **kwargs)
