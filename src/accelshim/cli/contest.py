"""Timing several ways of running one model against each other, fairly."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from accelshim.adapters.compat.diffusers import repeated_blocks

_SETTLE_SECONDS = 0.02  # a thread pool spins for a while after its work, and would slow the next contender's


@dataclasses.dataclass(frozen=True)
class Samples:
    """Seconds of each round."""

    rounds: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    def speed_ups(self, baseline: Samples) -> list[float]:
        """Round by round, so that a machine whose speed drifts moves both sides of a ratio together."""
        return [theirs / ours for theirs, ours in zip(baseline.rounds, self.rounds, strict=False)]

    def speed_up(self, baseline: Samples) -> float:
        return statistics.median(self.speed_ups(baseline))


def timed(step: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return step(), time.perf_counter() - start


def interleave(steps: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, Samples]:
    """Run each step once a round, the order rotating. The first is the baseline.

    A contender that took four times as long as the baseline in each of two rounds has lost, and sits out the rest.
    """
    names = list(steps)
    timings = {name: Samples([]) for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            if turn < 2 or max(timings[name].speed_ups(timings[names[0]])) > 0.25:
                time.sleep(_SETTLE_SECONDS)
                timings[name].rounds.append(timed(steps[name])[1])
    return timings


def twin(obj: Any) -> Any:
    """Another model or pipeline over the same weights. It can be compiled without touching `obj` or doubling memory."""
    parts = [obj] if isinstance(obj, torch.nn.Module) else obj.components.values()
    models = (part for part in parts if isinstance(part, torch.nn.Module))
    tensors = (tensor for model in models for tensor in itertools.chain(model.parameters(), model.buffers()))
    return copy.deepcopy(obj, {id(tensor): tensor for tensor in tensors})


def compile_with_inductor(model: torch.nn.Module) -> None:
    """Stock `torch.compile`, as diffusers advises it: by repeated block where there is one, else the whole model."""
    blocks = [module for module in model.modules() if type(module).__name__ in repeated_blocks(model)]
    lists = [child for child in model.children() if isinstance(child, torch.nn.ModuleList)]
    if not blocks and all(len({type(block) for block in members}) == 1 for members in lists):
        blocks = [block for members in lists for block in members]
    for block in blocks or [getattr(model, "decoder", model)]:
        block.compile(dynamic=False, **own_recompile_limit())


def own_recompile_limit() -> dict[str, Any]:
    """Keywords that keep one model's shapes from using up another's recompiles, where `torch.compile` has them."""
    wanted = {"recompile_limit": 64, "isolate_recompiles": True}
    return {name: value for name, value in wanted.items() if name in inspect.signature(torch.compile).parameters}
