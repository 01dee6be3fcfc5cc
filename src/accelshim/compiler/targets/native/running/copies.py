"""Keeps the 8-bit copies of weights between calls, for as long as nothing can have written to a weight.

A weight whose writes cannot all be seen gets no lasting copy. It is quantized again at each call, to the same bits.
"""

from __future__ import annotations

import array
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accelshim._torch_private.memory import read_address
from accelshim.base.unchanged import once_while_unchanged
from accelshim.compiler.targets.native import platforms
from accelshim.compiler.targets.native.running import writes

NOT_KEPT = (
    "with precision='int8', a weight is quantized again at each call, which is slow, because a write to it could go "
    "unseen: something else refers to its memory, such as a kept state_dict or a numpy array, or torch is before 2.13"
)

# One table for all plans: each that watched a weight by itself would hide a write from the others.
_kept = weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Any, Tensor]]()
_used_once = weakref.WeakSet[torch.UntypedStorage]()
_lock = threading.RLock()


class Wanted(NamedTuple):
    """One copy that a plan can use. Without one that is not needed, the kernel quantizes as it goes."""

    slot: int
    source: int  # the weight's slot
    size: int
    key: str
    is_needed: bool


class Copies:
    """Those of one plan. `remarks` gets what the report should say."""

    def __init__(self, wanted: Sequence[Wanted], remarks: set[str]) -> None:
        self._wanted, self._remarks = wanted, remarks
        self._slots = slice(wanted[0].slot, wanted[-1].slot + 1)
        self._storages = weakref.WeakSet[torch.UntypedStorage]()
        weakref.finalize(self, _forget, self._storages)

    def place(self, tensors: Sequence[Tensor], addresses: array.array[int], fill: Callable[[], None]) -> object:
        """Put their addresses in their slots. The result keeps them alive. `fill` writes those that have an address."""
        weights = [tensors[wanted.source] for wanted in self._wanted]
        if self._wanted[0].is_needed:  # the same for every token of a `generate`
            found = once_while_unchanged((self, *map(id, weights)), self._find, (weights, addresses, fill))
        else:
            found = self._find((weights, addresses, fill))
        addresses[self._slots] = found[0]
        return found

    def _find(self, call: tuple[list[Tensor], array.array[int], Callable[[], None]]) -> tuple[array.array[int], Any]:
        (weights, addresses, fill), copies, new = call, [], []
        with _lock:
            for wanted, weight in zip(self._wanted, weights, strict=True):
                kept, key = self._table(weight, wanted), (wanted.key, read_address(weight))
                if (copy := None if kept is None else kept.get(key)) is None and _is_worth_making(wanted, kept):
                    copy = torch.empty(wanted.size, dtype=torch.uint8, device="cpu")
                    if wanted.size >= platforms.LARGE_BYTES:
                        platforms.prefer_huge_pages(copy)
                    addresses[wanted.slot], addresses[wanted.source] = copy.data_ptr(), key[1]  # it may have moved
                    new.append((kept, key, copy))
                copies.append(copy)
            if new:
                fill()
            for kept, key, copy in new:
                if kept is not None:
                    kept[key] = copy
        # The weights go along, so that no other tensor takes the id of one while this is remembered.
        return array.array("Q", [0 if copy is None else copy.data_ptr() for copy in copies]), (copies, weights)

    def _table(self, weight: Tensor, wanted: Wanted) -> dict[Any, Tensor] | None:
        """The copies of this memory that are still true, if any can be kept."""
        storage = weight.untyped_storage()
        if (kept := _kept.get(storage)) is not None and writes.is_unwritten(weight):
            return kept
        _kept.pop(storage, None)
        if not wanted.is_needed and storage not in _used_once:  # a weight that is used once gains nothing
            _used_once.add(storage)
        elif isinstance(weight, torch.nn.Parameter) and writes.watch(weight):
            self._storages.add(storage)
            return _kept.setdefault(storage, {})
        elif wanted.is_needed:
            self._remarks.add(NOT_KEPT)
        return None


def _is_worth_making(wanted: Wanted, kept: dict[Any, Tensor] | None) -> bool:
    """A weight that has a copy for decoding gets no second one for prompts."""
    return wanted.is_needed or (kept is not None and not any(key.startswith("blocks") for key, _ in kept))


def _forget(storages: weakref.WeakSet[torch.UntypedStorage]) -> None:
    for storage in list(storages):
        _kept.pop(storage, None)
