"""Timing a pipeline's whole call, by component."""

from __future__ import annotations

import collections
import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from accelshim import synchronize
from accelshim.adapters import compiled
from accelshim.cli.contest import Samples
from accelshim.dispatch.intercept import intercept

REST, WHOLE = "the rest", "whole call"


def by_component(pipe: Any, call: Callable[[Any], Any], device: torch.device) -> dict[str, float]:
    """The seconds of `call(pipe)`: in each model that it called, in the rest, and in all."""
    seconds: dict[str, float] = collections.defaultdict(float)

    def timed(name: str, proceed: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
        synchronize(device)
        start = time.perf_counter()
        result = proceed(*args, **kwargs)
        synchronize(device)
        seconds[name] += time.perf_counter() - start
        return result

    with contextlib.ExitStack() as undo:
        for name, model in compiled.named_models(pipe).items():
            undo.callback(intercept(model, functools.partial(timed, name)))
        timed(WHOLE, call, None, (pipe,), {})
    whole = seconds.pop(WHOLE)
    return {**seconds, REST: whole - sum(seconds.values()), WHOLE: whole}


def race(
    pipes: Mapping[str, Any], call: Callable[[Any], Any], device: torch.device, rounds: int
) -> dict[str, dict[str, Samples]]:
    """For each component, each pipeline's times. They take turns, and should have been called before."""
    found: dict[str, dict[str, Samples]] = collections.defaultdict(lambda: {who: Samples([]) for who in pipes})
    for turn in range(rounds):
        for who in list(pipes)[:: -1 if turn % 2 else 1]:
            for name, seconds in by_component(pipes[who], call, device).items():
                found[name][who].rounds.append(seconds)
    return found
