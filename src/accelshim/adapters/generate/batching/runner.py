"""Runs a step of continuous batching as one joined program, or else block by block."""

from __future__ import annotations

import functools
from typing import Any

from accelshim.adapters.compat.transformers import CACHE
from accelshim.adapters.generate.batching.pages import PagedLayers, Pages, RepeatableError, without_indices
from accelshim.adapters.generate.batching.traced import run_paged_block, run_paged_glue
from accelshim.adapters.generate.blocks import LAYERS, PAGED_STEP, CacheDispatcher, Place, layer_numbers
from accelshim.adapters.generate.step.runner import StepRunner
from accelshim.adapters.generate.step.sites import CacheLayers
from accelshim.base.unchanged import modules_may_change
from accelshim.compiler.program import Program
from accelshim.compiler.program.paging import fuse_paged_attention
from accelshim.dispatch.dispatcher import Call
from accelshim.dispatch.model_call import run_eager
from accelshim.dispatch.model_state import ModelState
from accelshim.dispatch.region import Region


class PagedRunner(StepRunner):
    """The cache of its calls is a `Pages`."""

    _entries = (run_paged_glue, run_paged_block)

    def __init__(self, where: str, state: ModelState) -> None:
        super().__init__(where, state, pads=False)
        self._dispatcher = functools.cache(lambda where: CacheDispatcher(where, state, run_paged_block))

    def run(self, model: Any, /, **kwargs: Any) -> Any:
        if (step := self.find(model, (), kwargs, CACHE)) is not None:
            try:
                return step()
            except IndexError as error:  # its keys are written after it
                raise RepeatableError(*error.args) from error
        self.state.compiler.ledger.note(self.where, f"each step runs block by block, because {self.refusal.text}")
        pages = kwargs[CACHE]
        with PAGED_STEP.set_to((pages.real, functools.partial(self._run_block, pages))), modules_may_change():
            return model.forward(**pages.for_stock())

    def _run_block(self, pages: Pages, region: Region, call: Call, place: Place) -> Any:
        """The block has been given transformers' own cache, at `place` among its arguments, and a dense mask."""
        (block, args, kwargs), numbers = call, layer_numbers(call.module, pages)
        pool = next((pool for pool in pages.pools if len(numbers) == 1 and numbers[0] in pool.numbers), None)
        if pool is None or not {"read_index", "write_index"} <= kwargs.keys():
            reason = "it has no layer of the paged cache of its own, or is not given the indices into it"
            return run_eager(self.state, region.where, reason, lambda: block.forward(*args, **kwargs))
        row = pool.numbers.index(numbers[0])
        layers = PagedLayers(pool, {**kwargs, CACHE: pages.real}, row)
        given = {"place": place, "descriptions": [layers.description]}

        def finish(result: Any) -> Any:
            output, (new,) = result
            layers.assign([[tokens] for tokens in new], [row])
            return output

        traced = Call(block, args, {**without_indices(kwargs), LAYERS: given})
        return region.run_as(call, traced, self._dispatcher(region.where), finish)

    def _stepped(self, held: CacheLayers) -> list[Any]:
        return []

    def _layers(self, cache: Any, model: Any, added: int, stepped: list[Any] | None) -> CacheLayers:
        return CacheLayers(cache, cache.kinds)

    def _fused(self, program: Program) -> Program:
        return fuse_paged_attention(program)
