"""Finds the trace that fits a call of a region: one it used before, a sibling's, a stored one, or a new one."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import torch

from accelshim.compiler.backend import Compiler, ForbiddenError, place_of
from accelshim.compiler.capture import ambient, dynamo
from accelshim.compiler.capture.outline import outline
from accelshim.compiler.capture.step import current
from accelshim.compiler.executor import Compiled
from accelshim.compiler.targets.base import Target
from accelshim.compiler.warm_start import Trace, Traces
from accelshim.devices import attention
from accelshim.errors import AccelError, CompileError

MOST_TRACES = 64
MOST_STATIC_TRACES = 16  # where each one is a build by a slow compiler
_MOST_COMPARED = 8  # stored traces, of which the nearest explains a miss


class Call(NamedTuple):
    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Match(NamedTuple):
    trace: Trace
    compiled: Compiled
    inputs: list[Any]


class Shared:
    """What the regions of one model have in common."""

    def __init__(self, compiler: Compiler) -> None:
        self.compiler = compiler
        self.traces = Traces(compiler)
        self.failures: dict[Hashable, str] = {}
        self.eager_seconds = 0.0  # spent on timing eager code for the report
        self.changed = True  # since the share of compiled arithmetic was last measured


class Finder:
    """One region's history. Its traces are tried oldest first, so a state that it has seen builds nothing again."""

    def __init__(self, where: str, shared: Shared, varying: tuple[str, ...] = ()) -> None:
        self.where = where
        self.shared = shared
        self._varying = varying
        self._used: tuple[Trace, ...] = ()
        self._last: Trace | None = None
        self._place = torch.device("cpu")
        self._kernels = attention.registered()

    def find(self, call: Call) -> Match:
        """Raises CompileError if there is none and none can be made."""
        if self._kernels != (kernels := attention.registered()):
            self._used, self._kernels = (), kernels
        match = self._first(self._used, call)
        # At new sizes, an older trace may fit as well. Its binary is the one that the cache or a package holds.
        if match is None or (match.compiled.binding.sizes and not match.compiled.is_loaded(match.inputs)):
            match = self._search(call, match)
        if match.trace is not self._last:
            self._last, self.shared.changed = match.trace, True
        return match

    def _first(self, traces: Iterable[Trace], call: Call) -> Match | None:
        settings, unchanged = ambient.settings(self._place.type), current.unchanged
        for trace in traces:
            if trace.settings != settings or (of_arguments := trace.guard.arguments(*call)) is None:
                continue
            if unchanged is None:
                of_state = trace.guard.state(*call)
            elif (of_state := unchanged.get((self, trace), ...)) is ...:  # a miss is remembered too
                of_state = unchanged[self, trace] = trace.guard.state(*call)
            if of_state is not None and trace.compiled is not None:
                return Match(trace, trace.compiled, trace.guard.inputs(of_arguments, of_state))
        return None

    def _search(self, call: Call, known: Match | None) -> Match:
        shared, compiler = self.shared, self.shared.compiler
        if known is None and (reason := shared.failures.get(self._failure_key(call))) is not None:
            raise CompileError(reason)
        with dynamo.tracing():
            with compiler.charged():
                self._place = place_of([*ambient.tensors_in(call[1:]), *itertools.islice(call.module.parameters(), 1)])
                environment = shared.traces.environment(self._place)
                family = shared.traces.of(call.module, self._place)
                match = self._first((trace for trace in family if trace.environment == environment), call) or known
            if match is None:
                match = self._trace(call, environment, family)
            elif match.trace.stored and compiler.options.verify:
                self._verify(call, match)
            if match.trace not in self._used:
                self._used = (match.trace, *self._used) if known else (*self._used, match.trace)
            return match

    def remember(self, call: Call, reason: str) -> None:
        """Do not try again to compile calls like this one."""
        self.shared.failures[self._failure_key(call)] = reason

    def _failure_key(self, call: Call) -> Hashable:
        return outline(*call), *ambient.settings(self._place.type).values()

    def _trace(self, call: Call, environment: dict[str, str], family: list[Trace]) -> Match:
        compiler, settings = self.shared.compiler, ambient.settings(self._place.type)
        target, context = compiler.target(self._place)
        limit = MOST_STATIC_TRACES if context.device.static_shapes else MOST_TRACES
        if len(self._used) >= limit:
            raise ForbiddenError(f"it has been compiled for {limit} shapes and states already; further ones run eager")
        for weight in call.module.parameters():
            if type(weight) not in (torch.nn.Parameter, torch.Tensor):
                raise CompileError(f"its weights are of the tensor subclass {type(weight).__name__}")
        with compiler.working(f"tracing {self.where}"):
            target.prepare(context)
            variables = dynamo.Variables(() if context.device.static_shapes else self._varying)
            earlier = [self._last] if self._last else [trace for trace in family if trace.stored][-_MOST_COMPARED:]
            if earlier:
                previous, changes = min(((t, t.facts.changes(*call)) for t in earlier), key=lambda pair: len(pair[1]))
                compiler.ledger.note(self.where, _why(previous, {**environment, **settings}, changes))
                if previous is self._last:
                    floats = isinstance(target, Target)
                    sizes = not context.device.static_shapes and not self._varying
                    variables = previous.variables.widened(changes, sizes=sizes, floats=floats)
            try:
                captured, compiled = self._capture(call, variables)
            except CompileError as error:
                if variables == (fixed := dynamo.Variables()):
                    raise
                captured, compiled = self._capture(call, variables := fixed)
                compiler.ledger.note(self.where, f"it is traced for each size and number, because otherwise: {error}")
            trace = Trace(captured.facts(), environment, settings, variables, captured.result, lambda: compiled)
            if (match := self._first([trace], call)) is None:
                changes = trace.facts.changes(*call)
                raise CompileError(f"what it reads changes by itself: {changes and trace.facts.explain(changes)}")
            self.shared.traces.add(call.module, trace, compiled)
            if trace.why_not_stored:
                compiler.ledger.note(self.where, f"each start traces it again, because {trace.why_not_stored}")
        return match

    def _capture(self, call: Call, variables: dynamo.Variables) -> tuple[dynamo.Capture, Compiled]:
        captured = dynamo.capture(*call, variables)
        self.shared.compiler.ledger.add("traces")
        return captured, self.shared.compiler.compile(captured.graph, captured.example_inputs, self.where)

    def _verify(self, call: Call, match: Match) -> None:
        with self.shared.compiler.working(f"verifying {self.where}"):
            captured, fresh = self._capture(call, match.trace.variables)
        stored = match.compiled
        if (str(fresh.program), fresh.binding, captured.result) != (
            str(stored.program),
            stored.binding,
            match.trace.result,
        ):
            raise AccelError(
                f"The stored program of {self.where} is not what a fresh trace gives, so something that it reads has "
                "no fingerprint. Pass disable=['warm_start'], and please report this."
            )
        match.trace.stored = False


def _why(previous: Trace, conditions: dict[str, str], changes: list[Any]) -> str:
    before = {**previous.environment, **previous.settings}
    for name in conditions | before:
        was, now = (values.get(name, "as by default") for values in (before, conditions))
        if was != now:
            return f"traced again: {name} was {was} and is {now}"
    return f"traced again: {previous.facts.explain(changes) if changes else 'its program had left the cache'}"
