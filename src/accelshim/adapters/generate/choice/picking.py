"""Shortcuts for the `argmax` and the `multinomial` with which transformers' loop picks a token."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from accelshim._torch_private import generators
from accelshim.adapters.generate.choice import kernels

_MOST_CATEGORIES = 2**24  # beyond this, multinomial raises


def is_plain(value: Any, dtype: torch.dtype) -> bool:
    """Whether it is a matrix that numpy can read, and is not empty."""
    is_readable = type(value) is Tensor and value.is_cpu and value.dtype is dtype and not value.requires_grad
    return is_readable and value.ndim == 2 and value.numel() > 0


def argmax(scores: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs != {"dim": -1} or not is_plain(scores, torch.float32):
        return torch.argmax(scores, *args, **kwargs)
    return torch.from_numpy(scores.numpy().argmax(-1))  # as in torch: the first NaN, or else the first maximum


def multinomial(probabilities: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    is_usual = not args and kwargs == {"num_samples": 1} and is_plain(probabilities, torch.float32)
    tokens = draw(probabilities, torch.default_generator) if is_usual and can_draw() else None
    return torch.multinomial(probabilities, *args, **kwargs) if tokens is None else tokens


def draw(probabilities: Tensor, generator: torch.Generator) -> Tensor | None:
    """`torch.multinomial(probabilities, 1)`, if `can_draw`. None where that is left to torch, as bad input is."""
    rows, size = probabilities.shape
    if (c := kernels.load()) is None or size > _MOST_CATEGORIES or not probabilities.is_contiguous():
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
    weights = torch.arange(4000, dtype=torch.float32).view(8, -1) % 5
    tokens, expected = draw(weights, ours), torch.multinomial(weights, 1, generator=theirs)
    return tokens is not None and torch.equal(tokens, expected) and torch.equal(ours.get_state(), theirs.get_state())
