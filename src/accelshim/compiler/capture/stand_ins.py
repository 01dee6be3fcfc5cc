"""Methods that are traced as something else. The adapters add those of the libraries' quantized layers."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, NamedTuple


class StandIn(NamedTuple):
    """`method` is traced with the original's arguments. Both functions are at the top level of their modules.

    `describe(self)` is not traced. It gives a tuple of constants and plain tensors, which `method` gets after `self`.
    The guards call it again, by name, so exported packages need it to keep that name and its meaning.
    """

    method: Callable[..., Any]
    describe: Callable[[Any], tuple[Any, ...]] | None = None


Finder = Callable[[types.FunctionType, Any], StandIn | None]  # takes the function that is called, and its `self`

FINDERS: dict[str, list[Finder]] = {}  # by the name of the method


def find(function: types.FunctionType, owner: Any) -> StandIn | None:
    return next(filter(None, (finder(function, owner) for finder in FINDERS[function.__name__])), None)
