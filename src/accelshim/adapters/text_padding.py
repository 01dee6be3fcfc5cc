"""A text encoder that is called at many lengths is padded to a few, under its attention mask.

Each length is otherwise a build. Padding must not change the result, so it needs stock code that mixes tokens only
by SDPA, and the first padded call of each kind is compared with an eager call at the true length.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from accelshim._torch_private import modules as private
from accelshim.adapters.stock import is_stock
from accelshim.compiler.build_queue import WARMING_UP
from accelshim.devices import get_device
from accelshim.dispatch import torch_state
from accelshim.dispatch.intercept import BYPASS
from accelshim.dispatch.model_call import ALL_EAGER
from accelshim.dispatch.model_state import ModelState

_EXACT_LENGTHS = 2  # the first ones that are seen; most programs that use more use dozens
_UNIT = 16
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids")
_STOCK = ("transformers.", "torch.", "peft.", "kernels.")
_TOLERANCE = {torch.float16: 5e-3, torch.bfloat16: 4e-2}  # relative; 1e-4 for the others


class TextPadding:
    """The handler for the calls of a transformers model that does not generate."""

    def __init__(self, where: str, state: ModelState) -> None:
        self.where, self.compiler = where, state.compiler
        self._exact: set[int] = set()
        # For each kind of call, which of its results have an entry for each token; None if padding changes them.
        self._per_token: dict[Any, list[bool] | None] = {}

    def __call__(self, proceed: Callable[..., Any], model: Any, args: Any, kwargs: Any) -> Any:
        given = dict(zip(("input_ids",), args, strict=False)) | kwargs
        ids = given.get("input_ids")
        if len(given) != len(args) + len(kwargs) or not isinstance(ids, torch.Tensor) or ids.ndim != 2:
            return proceed(*args, **kwargs)
        length = ids.shape[1]
        if len(self._exact) < _EXACT_LENGTHS or WARMING_UP.value:
            self._exact.add(length)
        if length in self._exact or (padded := self._padded(model, given, ids)) is None:
            return proceed(*args, **kwargs)
        kind = tuple((name, isinstance(value, torch.Tensor) or value) for name, value in given.items())
        if kind not in self._per_token:
            return self._compare(kind, proceed, given, padded)
        if (per_token := self._per_token[kind]) is None:
            return proceed(*args, **kwargs)
        return _cut(proceed(**padded), per_token, length)

    def _padded(self, model: Any, given: dict[str, Any], ids: torch.Tensor) -> dict[str, Any] | None:
        compiler, length = self.compiler, ids.shape[1]
        if ALL_EAGER.value or compiler.forbidden or compiler.package or compiler.ledger.fallbacks:
            return None
        if not ids.is_cpu and not get_device(ids.device).static_shapes:  # its compiler takes any length
            return None
        tensors = {name: value for name, value in given.items() if not isinstance(value, bool | None)}
        if any(name not in _PER_TOKEN or getattr(value, "shape", ()) != ids.shape for name, value in tensors.items()):
            return None
        # Past the length, since transformers drops a mask that hides nothing, and that would be another trace.
        step = max(_UNIT, 1 << max(length.bit_length() - 3, 0))
        size = min(length // step * step + step, getattr(model.config, "max_position_embeddings", None) or 1 << 62)
        if not 0 < length < size or torch_state.why_eager(model, (), given) or not _hides_padding(model):
            return None
        tensors.setdefault("attention_mask", torch.ones_like(ids))
        fill = {"input_ids": max(getattr(model.config, "pad_token_id", None) or 0, 0)}
        return given | {name: F.pad(x, (0, size - length), value=fill.get(name, 0)) for name, x in tensors.items()}

    def _compare(self, kind: Any, proceed: Callable[..., Any], given: dict[str, Any], padded: dict[str, Any]) -> Any:
        with BYPASS.set_to(True):
            expected = proceed(**given)
        wanted, length = private.tree_leaves(expected), given["input_ids"].shape[1]
        if all(isinstance(leaf, torch.Tensor | None) for leaf in wanted):
            result = proceed(**padded)
            pairs = zip(private.tree_leaves(result), wanted, strict=True)
            per_token = [got is not None and got.shape != want.shape for got, want in pairs]
            result = _cut(result, per_token, length)
            if all(map(_agree, private.tree_leaves(result), wanted)):
                self._per_token[kind] = per_token
                self.compiler.ledger.note(self.where, "it is called at many lengths, so they are padded to a few")
                return result
        self._per_token[kind] = None
        self.compiler.ledger.note(self.where, "each length is built apart, because padding would change its result")
        return expected


def _hides_padding(model: Any) -> bool:
    """Whether only the libraries' code would see the padding, and none of it is known to depend on the length."""
    rope = str(getattr(model.config, "rope_parameters", ""))
    if getattr(model.config, "_attn_implementation", None) != "sdpa" or "dynamic" in rope or "longrope" in rope:
        return False
    parts, classes = [model], {}
    for part in parts:
        if part.training or private.hooks(part) or "forward" in vars(part):
            return False
        classes[type(part)] = part
        parts += [child for child in private.children(part).values() if child is not None]
    return all(is_stock(part, "forward", _STOCK) and not isinstance(part, torch.nn.Conv1d) for part in classes.values())


def _cut(result: Any, per_token: list[bool], length: int) -> Any:
    flags = iter(per_token)
    return private.tree_map(lambda leaf: leaf[:, :length].contiguous() if next(flags) else leaf, result)


def _agree(got: torch.Tensor | None, expected: torch.Tensor | None) -> bool:
    if got is None or expected is None:
        return got is expected
    if got.shape != expected.shape:
        return False
    ours, theirs = got.cpu().float(), expected.cpu().float()
    return bool((ours - theirs).norm() <= _TOLERANCE.get(got.dtype, 1e-4) * theirs.norm())
