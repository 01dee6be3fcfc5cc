"""A region: a module whose `forward` runs as one program. Its own hooks run around that, as Python."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from accelshim._torch_private import modules as private
from accelshim.base.errors import AccelWarning, CompileError
from accelshim.compiler.backend import ForbiddenError, located, strict_error
from accelshim.compiler.capture import dynamo
from accelshim.compiler.executor import Loaded
from accelshim.dispatch import observe, torch_state
from accelshim.dispatch.dispatcher import Call, Dispatcher, Match, refuse_overlap
from accelshim.dispatch.model_call import ALL_EAGER, MODEL_CALL, run_eager
from accelshim.dispatch.model_state import ModelState

_WRAPPED = "a forward in it is wrapped, as by offloading or a step cache, so its parts compile instead"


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
        self.split = split

    def __call__(self, proceed: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        """Stands in for a call of the module; see `intercept`."""
        if ALL_EAGER.value:
            return proceed(*args, **kwargs)
        if reason := torch_state.why_eager(module, args, kwargs):
            return run_eager(self.state, self.where, reason, lambda: proceed(*args, **kwargs))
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
                reason = torch_state.NEEDS_GRADIENTS
                return run_eager(self.state, self.where, reason, lambda: module.forward(*args, **kwargs))
            return self._compiled(call, match, loaded)
        return self._fall_back(call, reason, lasting)

    def _compiled(self, call: Call, match: Match, loaded: Loaded) -> Any:
        if loaded.fallbacks:
            self._record(located(self.where, loaded.fallbacks))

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
        self.ledger.add("compiled_calls", 1, loaded.flops)
        if (outer := MODEL_CALL.value) is not None:
            outer.compiled_flops += sum(loaded.flops.values())
        return result

    def _fall_back(self, call: Call, reason: str, lasting: bool) -> Any:
        has_parts = lasting and self.split is not None and self.split(call.module)
        # If the input is at fault, this raises the user's own error, and nothing is held against the module.
        with ALL_EAGER.set_to(ALL_EAGER.value and not has_parts):
            result = call.module.forward(*call.args, **call.kwargs)
        if lasting:
            self.state.failures.remember(*call, reason)
        if (outer := MODEL_CALL.value) is not None:
            outer.eager_regions += 1
        if has_parts and any("forward" in vars(part) for part in call.module.modules()):
            self.ledger.eager(self.where, _WRAPPED)
            return result
        first, said = not self.ledger.fallbacks, reason + "; its parts compile instead" * has_parts
        self.ledger.eager(self.where, said, fallback=True)
        self._record([(self.where, said)])
        if first and not self.state.compiler.options.strict:
            message = f"accelshim did not compile {self.where}: {reason}. accel_report lists any others."
            warnings.warn(message, AccelWarning, stacklevel=2)
        return result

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
