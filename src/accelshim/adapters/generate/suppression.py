"""A shortcut for transformers' logits processors that forbid a few tokens.

At every step, each of them searches the whole vocabulary for its tokens. On a CPU that is a tenth of Whisper's time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from accelshim.adapters.generate.gate import SERVED
from accelshim.adapters.stock import are_stock

# For each class: the attribute that holds its tokens, and whether it forbids them after a text of this length.
PROCESSORS: dict[type, tuple[str, Callable[[Any, int], bool]]] = {
    transformers.SuppressTokensLogitsProcessor: ("suppress_tokens", lambda self, length: True),
    transformers.SuppressTokensAtBeginLogitsProcessor: (
        "begin_suppress_tokens",
        lambda self, length: length == self.begin_index,
    ),
    transformers.MinLengthLogitsProcessor: ("eos_token_id", lambda self, length: length < self.min_length),
    transformers.MinNewTokensLengthLogitsProcessor: (
        "eos_token_id",
        lambda self, length: length - self.prompt_length_to_skip < self.min_new_tokens,
    ),
}


def suppress(original: Callable[..., Tensor], processor: Any, input_ids: Tensor, scores: Tensor) -> Tensor:
    """Wraps `__call__` of the `PROCESSORS`, within a `generate` that we serve."""
    is_served = SERVED.value is not None and type(processor) in PROCESSORS and scores.is_cpu
    if not is_served or not are_stock([original], ("transformers.",)):
        return original(processor, input_ids, scores)
    name, applies = PROCESSORS[type(processor)]
    if not applies(processor, input_ids.shape[-1]):
        return scores.clone()
    tokens = getattr(processor, name).cpu().long()
    return scores.index_fill(-1, tokens[(tokens >= 0) & (tokens < scores.shape[-1])], -torch.inf)


def suppress_in_place(processor: Any, input_ids: Tensor, scores: Tensor) -> bool:
    """The same as a shortcut of `choice/processors.py`."""
    name, applies = PROCESSORS[type(processor)]
    if applies(processor, input_ids.shape[-1]):
        values, tokens = scores.numpy(), getattr(processor, name).numpy(force=True).ravel().tolist()
        size = values.shape[1]
        values[:, [int(token) for token in tokens if 0 <= token < size]] = -torch.inf
    return True
