"""A region: a module whose `forward` runs as one program. Its own hooks run around that, as Python."""

from __future__ import annotations

import functools
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from accelshim._torch_private import modules as private
from accelshim.base.errors import AccelWarning, CompileError
from accelshim.base.thread_state import PerThread
from accelshim.compiler.backend import ForbiddenError, located, strict_error
from accelshim.compiler.capture import dynamo
from accelshim.compiler.executor import Loaded
from accelshim.dispatch import observe, torch_state
from accelshim.dispatch.dispatcher import Call, Dispatcher, Match, refuse_overlap
from accelshim.dispatch.model_call import MODEL_CALL
from accelshim.dispatch.model_state import ModelState

_MOST_EAGER_SECONDS = 1.0  # a cold start spends about this long on timing eager code, for the report
_MOST_TIMED_ARITHMETIC = 10**11

ALL_EAGER = PerThread(False)  # every region runs its own code, and records nothing


class Region:
    """`split`, if given, is called before a module that cannot be compiled runs eager, to compile its parts.

    `varying`, if given, are all the sizes that are variables, from the first trace on; see `dynamo.Variables`.
    """

    def __init__(
        self,
        where: str,
        state: ModelState,
        split: Callable[[torch.nn.Module], bool] | None = None,
        varying: tuple[str, ...] = (),
    ) -> None:
        self.where = where
        self.state = state
        self.ledger = state.compiler.ledger
        self._dispatcher = Dispatcher(where, state, varying)
        self._split = split

    def __call__(self, proceed: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        """Stands in for a call of the module; see `intercept`."""
        if ALL_EAGER.value:
            return proceed(*args, **kwargs)
        if reason := torch_state.why_eager(module, args, kwargs):
            return self._on_purpose(reason, lambda: proceed(*args, **kwargs))
        return private.call_with_hooks(module, self.forward, args, kwargs)

    def forward(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`module.forward(*args, **kwargs)`, compiled. The caller has asked `torch_state.why_eager`."""
        call, match, outer = Call(module, args, kwargs), None, MODEL_CALL.value
        try:
            with torch_state.outside_our_modes():
                match = self._dispatcher.find(call)
                refuse_overlap(match)
                loaded = match.compiled.loaded(match.inputs, self.where, outer.queue if outer else None)
        except CompileError as error:
            reason, lasting = str(error), match is None and not isinstance(error, ForbiddenError)
        else:
            if torch.is_grad_enabled() and torch_state.need_gradients(match.inputs):
                return self._on_purpose(torch_state.NEEDS_GRADIENTS, lambda: module.forward(*args, **kwargs))
            return self._compiled(call, match, loaded)
        return self._fall_back(call, reason, lasting)

    def _compiled(self, call: Call, match: Match, loaded: Loaded) -> Any:
        if loaded.fallbacks:
            self._record(located(self.where, loaded.fallbacks))
        if loaded.built and not loaded.timing.calls:
            self._time_eager(call, match, loaded)

        def run() -> Any:
            with torch_state.outside_our_modes():
                return dynamo.fill(match.trace.result, match.compiled.run(loaded, match.inputs))

        if observe.OBSERVERS:
            eager = functools.partial(_eager, call.module)
            result = observe.run_observed(
                observe.RegionCall(self.where, *call, self.state.compiler.options, run, eager)
            )
        else:
            result = run()
        self.ledger.add("compiled_calls")
        if (outer := MODEL_CALL.value) is not None:
            outer.arithmetic += loaded.timing.arithmetic
        return result

    def _on_purpose(self, reason: str, eager: Callable[[], Any]) -> Any:
        self._note_eager(reason)
        with ALL_EAGER.set_to(True):
            return eager()

    def _note_eager(self, reason: str) -> None:
        self.state.changed |= (self.where, reason) not in self.ledger.notes
        self.ledger.note(self.where, reason)
        self.ledger.add("eager_calls")

    def _fall_back(self, call: Call, reason: str, lasting: bool) -> Any:
        has_parts = lasting and self._split is not None and self._split(call.module)
        # If the input is at fault, this raises the user's own error, and nothing is held against the module.
        result = call.module.forward(*call.args, **call.kwargs)
        if lasting:
            self.state.failures.remember(*call, reason)
        if has_parts and any("forward" in vars(part) for part in call.module.modules()):
            self._note_eager(
                "a forward in it is wrapped, as by offloading or a step cache, so its parts compile instead"
            )
            return result
        first = not self.ledger.fallbacks
        self.ledger.add("eager_calls")
        self._record([(self.where, reason + "; its parts compile instead" * has_parts)])
        if first and not self.state.compiler.options.strict:
            message = f"accelshim did not compile {self.where}: {reason}. accel_report lists any others."
            warnings.warn(message, AccelWarning, stacklevel=2)
        return result

    def _record(self, fallbacks: Sequence[tuple[str, str]]) -> None:
        for where, reason in fallbacks:
            self.state.changed |= (where, reason) not in self.ledger.fallbacks
            self.ledger.fallback(where, reason)
        if self.state.compiler.options.strict:
            if (outer := MODEL_CALL.value) is None:
                raise strict_error(fallbacks)
            outer.refused += fallbacks  # the model's call raises, with those of all its regions

    def _time_eager(self, call: Call, match: Match, loaded: Loaded) -> None:
        """For the report's estimate of when the compile pays off. Only code without effects can be run twice."""
        program, state = match.compiled.program, self.state
        if program is None or program.updates or any(op.kind == "call" for op in program.ops):
            return
        if match.compiled.place.type != "cpu" or loaded.timing.arithmetic > _MOST_TIMED_ARITHMETIC:
            return
        with state.compiler.charged(), torch_state.outside_our_modes():
            for _ in range(2):  # the first eager call at a shape also sets up the library's kernels
                if state.eager_seconds < _MOST_EAGER_SECONDS:
                    start = time.perf_counter()
                    _eager(call.module, *call.args, **call.kwargs)
                    seconds = time.perf_counter() - start
                    state.eager_seconds += seconds
                    loaded.timing.eager_seconds = min(loaded.timing.eager_seconds, seconds)


def _eager(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with ALL_EAGER.set_to(True):
        return module.forward(*args, **kwargs)
