"""Finds or makes the joined program for a call of the model, and runs it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from accelshim.adapters.compat.transformers import GIVEN_BY_USER
from accelshim.adapters.generate import gate
from accelshim.adapters.generate.blocks import run_block
from accelshim.adapters.generate.cache.layers import Layers, Stepped, UnlikeError, kinds_of_layer, parts_of
from accelshim.adapters.generate.step.glue import GlueDispatcher, glue_call, model_output, new_tokens, run_glue
from accelshim.adapters.generate.step.join import Join
from accelshim.adapters.generate.step.sites import CacheLayers, Site
from accelshim.base.errors import CompileError
from accelshim.base.reasons import Cause, Reason
from accelshim.base.unchanged import once_while_unchanged
from accelshim.compiler.capture import dynamo
from accelshim.compiler.program import Program
from accelshim.dispatch import torch_state
from accelshim.dispatch.dispatcher import Call, Match, refuse_overlap
from accelshim.dispatch.failures import Streak
from accelshim.dispatch.model_call import MODEL_CALL
from accelshim.dispatch.model_state import ModelState
from accelshim.dispatch.region import Region
from accelshim.dispatch.traces import Trace

_MOST_JOINS = 16  # for one trace of the glue


class StepRunner:
    """For one model. With `pads`, its target builds for each shape, and the program is padded where that is proven."""

    _entries: tuple[dynamo.Entry, dynamo.Entry] = (run_glue, run_block)  # what is traced

    def __init__(self, where: str, state: ModelState, pads: bool) -> None:
        self.where, self.state, self._pads = where, state, pads
        of_glue, of_block = self._entries
        self._region = Region(f"{where}, one step", state)
        self._site = functools.cache(lambda source: Site(source, where, state, of_block, pads))
        self._glue = GlueDispatcher(self._region.where, state, self._site, of_glue, pads)
        self._joins: dict[Trace, tuple[Join, ...]] = {}  # by the glue's trace, the latest first
        self._kinds: tuple[tuple[int, ...], ...] = ()  # of the latest cache's layers
        self._streak: Streak | None = None  # of the calls that could not be joined
        self.refusal = Reason(Cause.UNSUPPORTED, "")  # why the latest of those could not

    def find(self, model: Any, args: Any, kwargs: dict[str, Any], name: str) -> Callable[[], Any] | None:
        """A function that makes the call, whose cache is `kwargs[name]`; or None, and then `refusal` says why."""
        if self._streak is not None and self._streak.skips(args, kwargs):
            return None
        # The caches whose like layers one trace has just changed alike, with only stock code run since.
        call, stepped = None, once_while_unchanged(self, dict, ())
        try:
            with torch_state.outside_our_modes():
                added = 0 if self._pads else new_tokens(args, kwargs)
                held = self._layers(kwargs[name], model, added, stepped.pop(id(kwargs[name]), None))
                call = glue_call(model, args, kwargs, name, held, model.device if self._pads else None)
                glue = self._glue.find_with(call, held)
                join, (inputs, fetched) = self._join(call, glue, held)
                match, outer = Match(join.trace, join.compiled, inputs), MODEL_CALL.value
                refuse_overlap(match)
                loaded = join.compiled.loaded(inputs, self._region.where, outer.queue if outer else None)
        except CompileError as error:
            self._refused(error.reason, Call(model, args, kwargs), call)
            return None
        self._streak = None

        def finish(result: Any) -> Any:
            join.assign(held, fetched, result[1])
            if len(fetched) == len(held.kinds):
                stepped[id(held.cache)] = self._stepped(held)
            return model_output(result[0], held.cache)

        return functools.partial(self._region.run_match, Call(model, args, kwargs), match, loaded, finish)

    def _stepped(self, held: CacheLayers) -> list[Stepped]:
        return [layers.stepped() for layers in held.kinds]

    def _layers(self, cache: Any, model: Any, added: int, stepped: list[Stepped] | None) -> CacheLayers:
        if stepped is None and any(len(set(map(id, part.layers))) < len(part.layers) for part in parts_of(cache)):
            raise CompileError("its cache holds one layer in two places")
        # A tensor that is written in place cannot be padded. In a cache that `generate` made, nobody else holds one.
        replaces = self._pads and gate.SERVED.value is model and not hasattr(cache, GIVEN_BY_USER)
        describe = functools.partial(Layers, cache, added=added, replaces=replaces)
        if stepped is not None:
            return CacheLayers(cache, [describe(each.numbers, stepped=each) for each in stepped])
        for kinds in (self._kinds, None):  # the latest cache's kinds are likely this one's too
            kinds = kinds_of_layer(cache) if kinds is None else kinds
            if sum(map(len, kinds)) == len(cache):
                try:
                    held, self._kinds = CacheLayers(cache, list(map(describe, kinds))), kinds
                except UnlikeError:
                    continue
                return held
        raise CompileError("the layers of its cache hold what cannot be compared")

    def _join(self, call: Call, glue: Match, held: CacheLayers) -> tuple[Join, Any]:
        if (found := self._known(call.module, glue, held)) is not None:
            return found
        compiler = self.state.compiler
        self.state.failures.check(*call)
        with dynamo.tracing():
            if (found := self._known(call.module, glue, held)) is not None:  # another thread has joined it
                return found
            join = Join(self._site, call.module, glue, held)
            context = compiler.target(glue.compiled.place)[1]
            if self._pads:
                join.compiled = compiler.adopt_padded(join.binding, join.program, context)
            else:
                join.compiled = compiler.adopt(join.binding, self._fused(join.program), {}, context)
            if (inputs := join.inputs(call.module, glue, held)) is None:
                raise CompileError("a block no longer returns what it did when the code around it was traced")
            self.state.traces.joined[join.compiled] = join.traces
            self._joins[glue.trace] = (join, *self._joins.get(glue.trace, ())[: _MOST_JOINS - 1])
            return join, inputs

    def _fused(self, program: Program) -> Program:
        """With the fusions that need the glue and the blocks in one program."""
        return program

    def _known(self, model: Any, glue: Match, held: CacheLayers) -> tuple[Join, Any] | None:
        for join in self._joins.get(glue.trace, ()):
            if (inputs := join.inputs(model, glue, held)) is not None:
                return join, inputs
        return None

    def _refused(self, reason: Reason, call: Call, of_glue: Call | None) -> None:
        is_new, self.refusal = reason is not self.refusal, reason
        if not reason.cause.lasts:
            return
        if of_glue is not None and is_new:
            self.state.failures.remember(*of_glue, reason)
            self._streak = None
        self._streak = self._streak or Streak()
        self._streak.failed(*call)
