"""The first call of each kind shows whether a model's code copes with a cache that is longer than its contents.

Most that does not raises an error. Some takes the last slots for the latest tokens, and is silently wrong; so where
transformers does not vouch for a class, the result is also compared with stock's.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import EncoderDecoderCache
from transformers.modeling_layers import GradientCheckpointingLayer

from accelshim._torch_private.modules import write_count
from accelshim.adapters.compat.transformers import CACHE, OLD_CACHE_NAMES
from accelshim.adapters.generate.decoding import Decoding
from accelshim.base.errors import StrictError
from accelshim.dispatch.model_call import ALL_EAGER

DIFFERS = "its code gives another result with a padded cache"
KEEPS_STATE = "it keeps state in its blocks, which padding or a second run would change"
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 6e-2  # far above rounding, and far below a misplaced mask


def first_of_its_kind(
    run: Callable[[], Any], model: Any, keywords: dict[str, Any], cache: Any, decoding: Decoding, compares: bool
) -> tuple[Any, str | None]:
    """The output of `run`; or else stock's, and the reason. Either way `cache` goes with that output.

    If the input is at fault, stock's own error is raised.
    """
    buffers, start = decoding.buffers, decoding.buffers.length
    # Stock goes on from its own cache where it can, since some code reads what a pass left under the padding.
    before, decoding.twin = decoding.twin, None
    if before is None or not compares or before.get_seq_length() != start:
        before = copy.deepcopy(cache) if compares or buffers.has_states else cache  # else a failed pass changes nothing
    held = _held_tensors(model) if compares else []
    expected = _as_stock(model, keywords, before) if compares else None
    if compares and not _are_same(held, _held_tensors(model)):
        reason = KEEPS_STATE
    else:
        try:
            output = run()
        except Exception as error:
            if isinstance(error, StrictError | MemoryError) or (before is cache and buffers.length != start):
                raise
            said = str(error).strip().partition("\n")[0][:120]
            reason = f"its code does not run with a padded cache ({type(error).__name__}: {said})"
        else:
            if expected is None or _agree(output.logits[:, -1], expected.logits[:, -1]):
                decoding.twin = before if compares and buffers.length > start + 1 else None  # no beam has parted yet
                return output, None
            reason = DIFFERS
    buffers.store()
    expected = _as_stock(model, keywords, before) if expected is None else expected
    if before is not cache:
        _take_contents(cache, before)
        if expected.get(CACHE) is before:
            expected[CACHE] = cache
    return expected, reason


def _as_stock(model: Any, keywords: dict[str, Any], cache: Any) -> Any:
    kept = {name: value for name, value in keywords.items() if name not in OLD_CACHE_NAMES}
    moved = {name: value.to(model.device) for name, value in kept.items() if isinstance(value, torch.Tensor)}
    with ALL_EAGER.set_to(True):
        return model.forward(**{**kept, **moved, CACHE: cache, "return_dict": True})


def _held_tensors(model: Any) -> list[tuple[torch.Tensor, int]]:
    """The tensors in the attributes and buffers of its blocks, each with its count of writes in place."""
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)] or [model]
    parts = [part for block in blocks for part in block.modules()]
    found = [value for part in parts for value in (*vars(part).values(), *part.buffers(recurse=False))]
    return [(value, write_count(value)) for value in found if isinstance(value, torch.Tensor)]


def _are_same(before: list[tuple[torch.Tensor, int]], after: list[tuple[torch.Tensor, int]]) -> bool:
    return [(id(tensor), count) for tensor, count in before] == [(id(tensor), count) for tensor, count in after]


def _agree(ours: torch.Tensor, expected: torch.Tensor) -> bool:
    is_half = expected.element_size() < 4 or torch.is_autocast_enabled("cpu")
    ours, expected = (logits.cpu().float().nan_to_num(0, 0, 0) for logits in (ours, expected))
    return bool((ours - expected).norm() <= (_HALF_TOLERANCE if is_half else _TOLERANCE) * expected.norm())


def _take_contents(cache: Any, other: Any) -> None:
    if isinstance(cache, EncoderDecoderCache):
        _take_contents(cache.self_attention_cache, other.self_attention_cache)
        _take_contents(cache.cross_attention_cache, other.cross_attention_cache)
        cache.is_updated.update(other.is_updated)
    else:
        for layer, theirs in zip(cache.layers, other.layers, strict=True):
            vars(layer).clear()
            vars(layer).update(vars(theirs))
