"""Whether an object runs only its library's code. What any other code reads or changes is not known."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any


def is_stock(obj: Any, method: str, packages: tuple[str, ...]) -> bool:
    """Whether its class, and the method as it is now, come from those packages, each named with a final dot."""
    function = getattr(type(obj), method, None)
    homes = type(obj).__module__, getattr(function, "__globals__", {}).get("__name__", "")
    return all(home.startswith(packages) for home in homes)


def is_wholly_stock(obj: Any, packages: tuple[str, ...]) -> bool:
    """Whether its classes, their methods and the callables that it holds all come from those packages or Python."""
    classes = type(obj).__mro__
    values = [
        obj,
        *classes,
        *getattr(obj, "__dict__", {}).values(),
        *(part for each in classes for part in vars(each).values()),
    ]
    return are_stock(values, packages)


def are_stock(values: Iterable[Any], packages: tuple[str, ...]) -> bool:
    """Whether those of `values` that can be called come from those packages or Python, decorators included."""
    homes = {home for value in values for home in _homes(value)}
    return all(f"{home}.".startswith(packages) or home.partition(".")[0] in sys.stdlib_module_names for home in homes)


def _homes(value: Any) -> Iterator[str]:
    """The Python modules of the code that runs when `value` is called, under any decorators."""
    if isinstance(value, FunctionType):
        yield value.__globals__.get("__name__", "")
        yield from _homes(vars(value).get("__wrapped__"))
    elif isinstance(value, MethodType | classmethod | staticmethod):
        yield from _homes(value.__func__)
    elif isinstance(value, functools.partial | functools.partialmethod):
        yield from _homes(value.func)
    elif isinstance(value, property):
        yield from _homes(value.fget)
    elif callable(value):
        yield (value if isinstance(value, type) else type(value)).__module__
