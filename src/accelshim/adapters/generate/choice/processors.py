"""Shortcuts for the logits processors of sampling, which give their bits.

A shortcut changes dense float32 scores [rows, vocabulary] in place. It returns false, with nothing changed, for what
it leaves to the processor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from accelshim.adapters.generate.choice import kernels
from accelshim.adapters.generate.choice.kernels import Kernels

Shortcut = Callable[[Any, Tensor, Tensor], bool]  # of the processor, the token ids and the scores


def _penalize(c: Kernels, processor: Any, input_ids: Tensor, scores: Tensor) -> bool:
    rows, size = scores.shape
    starts = processor.prompt_ignore_length
    if type(starts) is int and starts >= 0:
        starts = torch.full((rows,), starts)
    if not _are_ids(input_ids, 2, rows) or not (starts is None or _are_ids(starts, 1, rows)):
        return False
    first = None if starts is None else starts.data_ptr()
    return c.penalize(scores.data_ptr(), rows, size, input_ids.data_ptr(), input_ids.shape[1], first, processor.penalty)


def _are_ids(value: Any, dims: int, rows: int) -> bool:
    is_dense = type(value) is Tensor and value.is_cpu and value.dtype is torch.int64 and value.is_contiguous()
    return is_dense and value.ndim == dims and value.shape[0] == rows


def _divide(c: Kernels, processor: Any, input_ids: Tensor, scores: Tensor) -> bool:
    c.divide(scores.data_ptr(), *scores.shape, processor.temperature)
    return True


def _top_k(c: Kernels, processor: Any, input_ids: Tensor, scores: Tensor) -> bool:
    rows, size = scores.shape
    k = min(processor.top_k, size)
    return k > 0 and c.top_k(scores.data_ptr(), rows, size, k, processor.filter_value)


def _top_p(c: Kernels, processor: Any, input_ids: Tensor, scores: Tensor) -> bool:
    """Each row goes the first way that is sure: with no sort, with numpy's sort of the values alone, or as stock."""
    rows, size = scores.shape
    mass, kept = 1 - processor.top_p, processor.min_tokens_to_keep
    if not mass >= 0 or kept < 1:
        return False
    for row in range(rows):
        arguments = scores.data_ptr() + 4 * size * row, size, mass, kept, processor.filter_value
        if not c.top_p(*arguments):
            ascending = torch.from_numpy(np.sort(scores.numpy()[row]))
            probabilities = ascending.softmax(-1)
            if not c.sorted_top_p(*arguments, ascending.data_ptr(), probabilities.data_ptr()):
                scores[row] = processor(input_ids[row : row + 1], scores[row : row + 1])[0]
    return True


def _min_p(c: Kernels, processor: Any, input_ids: Tensor, scores: Tensor) -> bool:
    if processor.min_tokens_to_keep != 1 or not processor.min_p <= 1:
        return False
    probabilities = scores.softmax(-1)
    c.min_p(scores.data_ptr(), *scores.shape, probabilities.data_ptr(), processor.min_p, processor.filter_value)
    return True


# For each class: its shortcut, the name of its setting, and a value to try that with.
SHORTCUTS: dict[type, tuple[Callable[[Kernels, Any, Tensor, Tensor], bool], str, float]] = {
    transformers.RepetitionPenaltyLogitsProcessor: (_penalize, "penalty", 1.3),
    transformers.TemperatureLogitsWarper: (_divide, "temperature", 0.7),
    transformers.TopKLogitsWarper: (_top_k, "top_k", 50),
    transformers.TopPLogitsWarper: (_top_p, "top_p", 0.8),
    transformers.MinPLogitsWarper: (_min_p, "min_p", 0.1),
}


@functools.cache
def shortcut_for(kind: type) -> Shortcut | None:
    """None without the kernels, or if these releases give other scores, as a sort with another order of ties does."""
    if (c := kernels.load()) is None:
        return None
    function, name, setting = SHORTCUTS[kind]

    def shortcut(processor: Any, input_ids: Tensor, scores: Tensor) -> bool:
        is_number = type(getattr(processor, name)) in (int, type(setting))  # some assign a tensor, a value for each row
        return is_number and function(c, processor, input_ids, scores)

    scores = (torch.arange(2000, dtype=torch.float32).view(2, -1) * 37 % 41 - 20) / 7
    scores[1] = -1  # here rounding decides where top-p ends
    processor, input_ids = kind(setting), torch.tensor([[1, 2, 1], [999, 0, 3]])
    expected = processor(input_ids, scores.clone())
    try:
        agrees = shortcut(processor, input_ids, scores) and torch.equal(scores, expected)
    except AttributeError:
        return None
    return shortcut if agrees else None
