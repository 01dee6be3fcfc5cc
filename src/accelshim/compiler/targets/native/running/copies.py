"""Keeps the 8-bit copies of weights between calls, for as long as nothing can have written to a weight.

A weight whose writes cannot all be seen gets no lasting copy. It is quantized again at each call, to the same bits.
"""

from __future__ import annotations

import array
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accelshim._torch_private.memory import read_address
from accelshim.base.unchanged import once_while_unchanged
from accelshim.compiler.targets.native import platforms
from accelshim.compiler.targets.native.running import writes

NOT_KEPT = (
    "with precision='int8', a weight is quantized again at each call, which is slower, because a write to it could go "
    "unseen: something else refers to its memory, such as a kept state_dict or a numpy array, or torch is before 2.13"
)

# One table for all plans: each that watched a weight by itself would hide a write from the others.
_kept = weakref.WeakKeyDictionary[torch.UntypedStorage, dict[Any, Tensor]]()
_used_once = weakref.WeakSet[torch.UntypedStorage]()
_lock = threading.RLock()


class _Found(NamedTuple):
    """The copies for one call, with None for any that it does without, and where they and their weights lie."""

    sources: Any
    copies: list[Tensor | None]
    addresses: array.array[int]


# What each plan last found, if all of that is kept. It is emptied whenever a storage enters or leaves the table above.
_latest = weakref.WeakKeyDictionary[Any, _Found]()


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
        self._sources = [each.source for each in wanted]
        self._storages = weakref.WeakSet[torch.UntypedStorage]()
        weakref.finalize(self, _forget, self._storages)

    def place(self, tensors: Sequence[Tensor], addresses: array.array[int], fill: Callable[[], None]) -> object:
        """Put their addresses in their slots. The result keeps them alive. `fill` writes those that have an address."""
        weights, sources = [tensors[i] for i in self._sources], [addresses[i] for i in self._sources]
        with _lock:
            found = _latest.get(self)
            if found is None or found.sources != sources or not all(map(writes.is_unwritten, weights)):
                found = self._find(weights, addresses, fill)
        addresses[self._slots] = found.addresses
        return found

    def _find(self, weights: list[Tensor], addresses: array.array[int], fill: Callable[[], None]) -> _Found:
        # Copies that cannot be kept at least serve every token of one `generate`.
        for_now: dict[Any, Any] = once_while_unchanged(Copies, dict, ())
        copies, new, are_kept = [], [], True
        for wanted, weight in zip(self._wanted, weights, strict=True):
            if (table := self._table(weight, wanted)) is None:
                table, are_kept = for_now.setdefault(weight.untyped_storage(), {}) if wanted.is_needed else None, False
            key = wanted.key, read_address(weight)  # which has changed if the weight has just moved
            if (copy := None if table is None else table.get(key)) is None and _is_worth_making(wanted, table):
                copy = torch.empty(wanted.size, dtype=torch.uint8, device="cpu")
                if wanted.size >= platforms.LARGE_BYTES:
                    platforms.prefer_huge_pages(copy)
                addresses[wanted.slot], addresses[wanted.source] = copy.data_ptr(), key[1]
                new.append((table, key, copy))
            copies.append(copy)
        if new:
            fill()
        for table, key, copy in new:
            assert table is not None
            table[key] = copy
        places = array.array("Q", [0 if copy is None else copy.data_ptr() for copy in copies])
        found = _Found(list(map(read_address, weights)), copies, places)
        if are_kept:
            _latest[self] = found
        return found

    def _table(self, weight: Tensor, wanted: Wanted) -> dict[Any, Tensor] | None:
        """The copies of this memory that are still true, if any can be kept."""
        storage = weight.untyped_storage()
        if (kept := _kept.get(storage)) is not None and writes.is_unwritten(weight):
            return kept
        if kept is not None:
            _forget([storage])
        if not wanted.is_needed and storage not in _used_once:  # a weight that is used once gains nothing
            _used_once.add(storage)
        elif isinstance(weight, torch.nn.Parameter) and writes.watch(weight):
            self._storages.add(storage)
            _latest.clear()
            return _kept.setdefault(storage, _Table())
        elif wanted.is_needed or isinstance(weight, torch.nn.Parameter):
            self._remarks.add(NOT_KEPT)
        return None


class _Table(dict[Any, Tensor]):
    def __del__(self, forget: Callable[[], None] = _latest.clear) -> None:
        forget()  # its storage may have died, and another may now lie at the same address


def _is_worth_making(wanted: Wanted, table: dict[Any, Tensor] | None) -> bool:
    """A weight that has a copy for decoding gets no second one for prompts."""
    return table is not None and (wanted.is_needed or not any(key.startswith("blocks") for key, _ in table))


def _forget(storages: Iterable[torch.UntypedStorage]) -> None:
    for storage in list(storages):
        _kept.pop(storage, None)
        _latest.clear()
        writes.stop_watching(storage)
