"""Whether modules have been changed. As in `watch.py`, the versions that CPython keeps for their dicts tell."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Iterable
from typing import Any

from torch import nn

from accelshim._torch_private import capture as private

_GONE: Iterable[dict[str, Any]] = itertools.repeat({})  # in place of the dicts of a module that has died


class Stamp:
    """Each of `dicts` is a module, which is held weakly, and the name of a dict of its."""

    def __init__(self, dicts: Iterable[tuple[nn.Module, str]] = ()) -> None:
        pairs = list(dicts)
        self._modules, self._names = [weakref.ref(module) for module, _ in pairs], [name for _, name in pairs]
        self._version = private.dict_version
        self._versions = self._now()

    def holds(self) -> bool:
        return self._now() == self._versions

    def written(self) -> list[tuple[Any, str]]:
        changed = map(operator.ne, self._now(), self._versions)
        return list(itertools.compress(zip(map(operator.call, self._modules), self._names, strict=True), changed))

    def _now(self) -> list[int]:
        return list(map(self._version, map(getattr, map(operator.call, self._modules), self._names, _GONE)))
