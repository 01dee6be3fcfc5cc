"""Finds the trace that fits a call of a region: one it used before, a sibling's, a stored one, or a new one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from accelshim.base.cpython import with_deep_stack
from accelshim.base.errors import AccelError, CompileError, ForbiddenError
from accelshim.base.reasons import Cause
from accelshim.base.tensors import tensors_in
from accelshim.base.unchanged import once_while_unchanged
from accelshim.compiler.backend import place_of
from accelshim.compiler.capture import dynamo, explanations
from accelshim.compiler.capture.guards import Change
from accelshim.compiler.capture.variables import Variables
from accelshim.compiler.executor import Compiled
from accelshim.compiler.overlap import check_overlap
from accelshim.compiler.targets.base import Target
from accelshim.devices import attention
from accelshim.dispatch import retraces, torch_state
from accelshim.dispatch.guard_checker import ModelCheck
from accelshim.dispatch.model_call import traces_after
from accelshim.dispatch.model_state import ModelState
from accelshim.dispatch.traces import Trace

MOST_TRACES = 64
MOST_STATIC_TRACES = 16  # where each one is a build by a slow compiler
_MOST_BRANCHES = 8  # traces that differ only in the way that the values in tensors lead
_MOST_IN_VAIN = 6  # traces in a row, all for the same guard, of which none served for long
_FEW_CALLS = 4
_MOST_COMPARED = 8  # stored traces, of which the nearest explains a miss


class Call(NamedTuple):
    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Match(NamedTuple):
    trace: Trace
    compiled: Compiled
    inputs: list[Any]


def refuse_overlap(match: Match) -> None:
    """`check_overlap`, once within `modules_unchanged`."""
    if match.compiled.updated:
        once_while_unchanged(match.compiled, functools.partial(check_overlap, match.compiled), match.inputs)


class Dispatcher:
    """Chooses among one region's traces. It keeps them all, so a state that it has seen builds nothing again.

    The sizes of argument tensors are symbolic from the first trace on, and so is what the patterns in `varying` match
    (see `Variables.sizes`). A delegate starts with those patterns alone. On a device that builds for each shape all
    sizes are fixed. With `symbolic`, neither exception applies. `entry` is traced in place of the module's `forward`.
    """

    def __init__(
        self,
        where: str,
        state: ModelState,
        varying: tuple[str, ...] = (),
        *,
        symbolic: bool = False,
        entry: dynamo.Entry | None = None,
    ) -> None:
        self.where = where
        self.state = state
        self._varying, self._symbolic, self._entry = varying, symbolic, entry
        self._purpose = {} if entry is None else {"what is traced": entry.__name__ + " for padding" * symbolic}
        self._used: tuple[Trace, ...] = ()
        self._checks: dict[Trace, ModelCheck] = {}  # for each of those
        self._last: Trace | None = None
        self._sizes: retraces.Sizes = {}  # that it was last compiled for
        self._calls = 0  # since the latest trace
        self._in_vain: dict[str, tuple[int, str]] = {}  # for each guard that failed: how often in a row, and its value
        self._origin = " ".join([state.identity, where, *self._purpose.values()])
        self._place, self._device_type = torch.device("cpu"), "cpu"  # reading a device's type is slow
        self._fixes_threads = False  # a delegate's CPU code may hold one buffer for each thread
        self._kernels = attention.registered()

    def find(self, call: Call) -> Match:
        """Raises CompileError if there is none and none can be made."""
        return self.find_traced(call, or_trace=True)  # type: ignore[return-value]

    def find_traced(self, call: Call, or_trace: bool = False) -> Match | None:
        """Among the traces that exist. Raises CompileError if a call like this one has failed before."""
        self._follow_kernels()
        match = self._first(self._used, call)
        # At new sizes, an older trace may fit as well. Its binary is the one that the cache or a package holds.
        if match is None or (match.compiled.binding.sizes and not match.compiled.is_loaded(match.inputs)):
            match = self._search(call, match, or_trace)
        if match is not None:
            self._last, self._calls = match.trace, self._calls + 1
        return match

    def find_used(self, call: Call) -> Match | None:
        """Among the traces that were found here before."""
        self._follow_kernels()
        return self._first(self._used, call)

    def check_model(self, trace: Trace, module: torch.nn.Module) -> list[Any] | None:
        """For a trace that was found here before: its inputs from the module, if its guards on that still hold."""
        self._follow_kernels()
        return self._checks[trace](module) if trace in self._checks else None

    def _follow_kernels(self) -> None:
        if self._kernels != (kernels := attention.registered()):
            self._used, self._checks, self._kernels = (), {}, kernels

    def _settings(self) -> dict[str, str]:
        found = torch_state.settings(self._device_type)
        found = found | self._purpose if self._purpose else found
        return {**found, "the number of threads": str(torch.get_num_threads())} if self._fixes_threads else found

    def _first(self, traces: Iterable[Trace], call: Call) -> Match | None:
        settings, missed = self._settings(), False
        for trace in traces:
            if trace.settings != settings or (of_arguments := trace.checker.arguments(*call)) is None:
                continue
            check = self._checks.get(trace) or ModelCheck(trace.checker)
            of_model = once_while_unchanged((self, trace), check, call.module)
            if of_model is not None and trace.compiled is not None:
                if missed and traces is self._used:  # the model is in another state now, and will likely stay in it
                    self._use(trace, first=True)
                return Match(trace, trace.compiled, trace.checker.inputs(of_arguments, of_model))
            missed = True
        return None

    def _use(self, trace: Trace, first: bool) -> None:
        if trace not in self._checks:
            self._checks[trace] = ModelCheck(trace.checker)
        if first:
            self._used = (trace, *(other for other in self._used if other is not trace))
        elif trace not in self._used:
            self._used += (trace,)

    def _search(self, call: Call, known: Match | None, or_trace: bool) -> Match | None:
        state, compiler = self.state, self.state.compiler
        if known is None:
            state.failures.check(*call)
        with dynamo.tracing():
            with compiler.charged():
                self._place = place_of([*tensors_in(call[1:]), *itertools.islice(call.module.parameters(), 1)])
                self._device_type = self._place.type
                self._fixes_threads = self._device_type == "cpu" and not isinstance(
                    compiler.target(self._place)[0], Target
                )
                environment = state.traces.environment(self._place)
                family = state.traces.of(call.module, self._place)
                usable = (trace for trace in family if not trace.guards.unvouched or trace in self._checks)
                match = self._first((trace for trace in usable if trace.environment == environment), call) or known
            if match is None and not or_trace:
                return None
            if match is None:
                try:
                    match = with_deep_stack(lambda: self._trace(call, environment, family))
                except CompileError as error:
                    if error.reason.cause is Cause.LONG_LOOP:  # any other failure may yet prove to be the input's fault
                        state.failures.remember(*call, error.reason)
                    raise
            elif match.trace.stored and compiler.options.verify:
                self._verify(call, match)
            self._use(match.trace, first=known is not None)
            self._sizes = retraces.sizes_of(*call[1:])
            return match

    def _trace(self, call: Call, environment: dict[str, str], family: list[Trace]) -> Match:
        compiler, settings = self.state.compiler, self._settings()
        target, context = compiler.target(self._place)
        limit = MOST_STATIC_TRACES if context.device.static_shapes else MOST_TRACES
        if len(self._used) >= limit:
            raise ForbiddenError(f"it has been compiled for {limit} shapes and states already; further ones run eager")
        readers = [trace.guards for trace in self._used if trace.guards.reads_values]
        if len(readers) >= _MOST_BRANCHES <= sum(explanations.only_values_differ(guards, call) for guards in readers):
            raise CompileError(f"it branches on the values in tensors in more than {_MOST_BRANCHES} ways")
        with compiler.working(f"tracing {self.where}", traces_after(self.state, call.module)):
            sizes, floats = self._symbolic or not context.device.static_shapes, isinstance(target, Target)
            variables = usual = Variables(tuple(sorted(self._varying))) if sizes else Variables()
            # A delegate's code for symbolic sizes can be slower, so it gets them only once a size has changed.
            if self._symbolic or (sizes and isinstance(target, Target)):
                variables = usual = usual | Variables.of_arguments(*call[1:])
            own = [trace for trace in family if trace.stored and trace.origin in ("", self._origin)]
            if earlier := [self._last] if self._last else own[-_MOST_COMPARED:]:
                previous, changes = min(((t, t.guards.changes(*call)) for t in earlier), key=lambda pair: len(pair[1]))
                if previous is self._last:
                    self._refuse_churn(previous, changes, call)
                    variables = previous.variables.widened(changes, sizes=sizes, floats=floats)
                why = retraces.why_traced_again(previous, {**environment, **settings}, changes, call, self._sizes)
                compiler.ledger.note(self.where, why)
            choices = dict.fromkeys([variables | usual, usual, Variables(floats=variables.floats), Variables()])
            if usual.tensors and not self._may_fix_sizes(call):
                choices = {choice: None for choice in choices if choice.tensors}
            variables, captured, compiled = self._capture_first(call, list(choices))
            if torch_state.only_attention_kernels_differ(settings, now := self._settings()):  # torch has reordered them
                settings, (captured, compiled) = now, self._capture(call, variables)
            trace = Trace(captured.guards(), environment, settings, variables, captured.result, lambda: compiled)
            trace.origin = self._origin
            if (match := self._first([trace], call)) is None:
                changes = trace.guards.changes(*call)
                why = explanations.explain(trace.guards, changes, call.module) if changes else "which part is not known"
                raise CompileError(f"what it reads changes by itself: {why}")
            self.state.traces.add(call.module, trace, compiled)
            if trace.why_not_stored:
                alone = " and no other block shares it" if trace.guards.unvouched else ""
                compiler.ledger.note(self.where, f"each start traces it again{alone}, because {trace.why_not_stored}")
        return match

    def _refuse_churn(self, previous: Trace, changes: list[Change], call: Call) -> None:
        """Raises CompileError if one thing, other than a size, is different at almost every call."""
        earlier = self._in_vain if self._calls <= _FEW_CALLS else {}
        failed = explanations.other_than_sizes(previous.guards, changes)
        self._in_vain, self._calls = {}, 0
        for expr, change in failed.items():
            count, before = earlier.get(expr, (0, None))
            if count < _MOST_IN_VAIN or change.now != before:  # or else it has come to rest
                self._in_vain[expr] = count + 1, change.now
        if restless := [failed[expr] for expr, (count, _) in self._in_vain.items() if count > _MOST_IN_VAIN]:
            why = explanations.explain(previous.guards, restless, call.module)
            raise CompileError(f"almost every call needs a new trace: {why}")

    def _capture_first(self, call: Call, choices: list[Variables]) -> tuple[Variables, dynamo.Capture, Compiled]:
        """With the first of `choices` that can be traced."""
        variables, *others = choices
        try:
            return variables, *self._capture(call, variables)
        except CompileError as error:
            if not others or error.reason.cause is Cause.LONG_LOOP:
                raise
            found = self._capture_first(call, others)
            self.state.compiler.ledger.note(
                self.where, f"it is traced for each size and number, because otherwise: {error}"
            )
            return found

    def _may_fix_sizes(self, call: Call) -> bool:
        """Whether a trace for each set of sizes is worth having, where one for all sizes fails."""
        return True

    def _compile(self, captured: dynamo.Capture) -> Compiled:
        return self.state.compiler.compile(captured.graph, captured.example_inputs, self.where)

    def _capture(self, call: Call, variables: Variables) -> tuple[dynamo.Capture, Compiled]:
        with dynamo.interruptible(), dynamo.quickly(variables):
            captured = dynamo.capture(*call, variables, self._entry)
            self.state.compiler.ledger.add("traces")
            return captured, self._compile(captured)

    def _verify(self, call: Call, match: Match) -> None:
        with self.state.compiler.working(f"verifying {self.where}"):
            captured, fresh = self._capture(call, match.trace.variables)
        stored = match.compiled
        if (fresh.digest, fresh.binding, captured.result) != (stored.digest, stored.binding, match.trace.result):
            raise AccelError(
                f"The stored program of {self.where} is not what a fresh trace gives, so something that it reads has "
                "no fingerprint. Pass disable=['warm_start'], and please report this."
            )
        match.trace.stored = False
