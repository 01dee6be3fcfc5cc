"""The fast path of a guard check: rather than evaluate the guards again, see that nothing they read was written to.

CPython gives each dict a version that changes at every write, and objects and classes keep their state in dicts. So
most guards reduce to a list of versions, which loops in C compare. The few that read anything else are left over.
"""

from __future__ import annotations

import functools
import gc
import operator
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from accelshim._torch_private import capture as private
from accelshim.dispatch.dependencies import Dependencies, Slot

# From Python 3.12 on, torch keeps the versions, and misses that `update` or `|=` fills an empty dict.
_MISSES_FIRST_UPDATE = sys.version_info >= (3, 12)


class Watch:
    """Whether all that some guards depend on is as it was. It keeps no module alive, nor the weights of a dead one."""

    def __init__(self, read: Dependencies, slots: list[Slot]) -> None:
        self._state: list[Any] = []
        release = functools.partial(_release, self._state)
        objects = list(read.objects.values())
        modules = [each for each in objects if isinstance(each, torch.nn.Module)]
        others = [each for each in objects if not isinstance(each, torch.nn.Module)]
        refs = [weakref.ref(each, release) for each in modules]
        dicts = [*{**read.dicts, **{id(vars(each)): vars(each) for each in objects}}.values()]
        self._root = weakref.ref(read.root, release)
        self._version = private.dict_version
        self._versions = sum(map(self._version, dicts))  # versions only grow, so their sum changes if one does
        self._namespaces, self._namespace_versions = list(read.namespaces.values()), -1
        referents = gc.get_referents(*modules, *others)  # each one's class and `__dict__`, which can be assigned to
        lookups, by_key = read.lookups and _columns(read.lookups.values(), 4), _columns(read.by_key.values(), 4)
        empty = [each for each in dicts if not each] if _MISSES_FIRST_UPDATE else []
        self._state += refs, others, referents, dicts, empty, lookups, by_key, _columns(slots, 2)

    def tensors(self, module: torch.nn.Module) -> list[torch.Tensor] | None:
        """What the slots hold, or None if something may have changed."""
        try:
            refs, others, referents, dicts, empty, lookups, by_key, slots = self._state
            if module is not self._root() or sum(map(self._version, dicts)) != self._versions or any(empty):
                return None
            if (versions := sum(map(self._version, self._namespaces))) != self._namespace_versions:
                if not _same(*by_key):
                    return None
                self._namespace_versions = versions
            if lookups and not _same(*lookups):
                return None
            if gc.get_referents(*map(operator.call, refs), *others) == referents:
                return list(map(operator.getitem, *slots))
        except Exception:  # a module has died, or an attribute is gone
            pass
        return None


def _same(functions: Any, owners: Any, keys: Any, found: Any) -> bool:
    return all(map(operator.is_, map(operator.call, functions, owners, keys), found))


def _columns(rows: Iterable[tuple[Any, ...]], count: int) -> list[tuple[Any, ...]]:
    return list(zip(*rows, strict=True)) or [()] * count


def _release(state: list[Any], _: object) -> None:
    state.clear()
