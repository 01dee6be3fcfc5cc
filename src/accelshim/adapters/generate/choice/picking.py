"""Shortcuts for the `argmax`, or the `softmax` and `multinomial`, with which transformers' loop picks a token."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from accelshim._torch_private import generators
from accelshim._torch_private.modules import tree_map
from accelshim.adapters.generate.choice import kernels

_MOST_CATEGORIES = 2**24  # beyond this, multinomial raises


class _StandIn(Tensor):
    """A tensor that has a shortcut for one use. For any other it is `plain`, dense float32 [rows, vocabulary]."""

    plain: Tensor

    @classmethod
    def of(cls, plain: Tensor) -> Tensor:
        self = plain.as_subclass(cls)
        self.plain = plain
        return self

    def shortcut(self, function: Callable[..., Any], keywords: Mapping[str, Any]) -> Tensor | None:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(args) == 1 and type(args[0]) is cls and (result := args[0].shortcut(func, kwargs)) is not None:
            return result
        args, kwargs = tree_map(lambda value: value.plain if isinstance(value, _StandIn) else value, (args, kwargs))
        return func(*args, **kwargs)


class Scores(_StandIn):
    def shortcut(self, function: Callable[..., Any], keywords: Mapping[str, Any]) -> Tensor | None:
        if function is torch.argmax and keywords == {"dim": -1}:
            return torch.from_numpy(self.plain.numpy().argmax(-1))  # as in torch: the first NaN, or the first maximum
        if function is torch.nn.functional.softmax and keywords.get("dim") == -1 and keywords.get("dtype") is None:
            return _Probabilities.of(self.plain.softmax(-1))
        return None


class _Probabilities(_StandIn):
    def shortcut(self, function: Callable[..., Any], keywords: Mapping[str, Any]) -> Tensor | None:
        if function is torch.multinomial and keywords == {"num_samples": 1} and can_draw():
            return draw(self.plain, torch.default_generator)
        return None


def draw(probabilities: Tensor, generator: torch.Generator) -> Tensor | None:
    """`torch.multinomial(probabilities, 1)` for a softmax's result, if `can_draw`. None where torch would raise."""
    rows, size = probabilities.shape
    if (c := kernels.load()) is None or size > _MOST_CATEGORIES:
        return None
    tokens = torch.empty(rows, 1, dtype=torch.int64)
    engine, mutex = generators.engine_and_mutex(generator, c.mutex_bytes)
    return tokens if c.draw(probabilities.data_ptr(), rows, size, engine, mutex, tokens.data_ptr()) else None


@functools.cache
def can_draw() -> bool:
    """Whether `draw` gives this torch's tokens, and leaves a generator as it does."""
    if (c := kernels.load()) is None or not generators.is_laid_out(c.mutex_bytes):
        return False
    ours, theirs = (torch.Generator().manual_seed(1) for _ in range(2))
    probabilities = (torch.arange(4000, dtype=torch.float32).view(8, -1) % 5).log().softmax(-1)
    tokens, expected = draw(probabilities, ours), torch.multinomial(probabilities, 1, generator=theirs)
    return tokens is not None and torch.equal(tokens, expected) and torch.equal(ours.get_state(), theirs.get_state())
