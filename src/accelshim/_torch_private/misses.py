"""Dynamo guards on what a lookup found, and not on a lookup that found nothing. Import this only to trace."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._dynamo.exc import ObservedAttributeError, ObservedKeyError
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import ConstDictVariable, PythonModuleVariable, UserDefinedObjectVariable, dicts

GETATTR = "var_getattr" if hasattr(PythonModuleVariable, "var_getattr") else "tp_getattro_impl"  # from torch 2.14


@contextlib.contextmanager
def wrapping(*methods: tuple[type, str, Callable[..., Any]]) -> Iterator[None]:
    """Replace each method by `around(self, original, ...)`, or a static one by `around(original, ...)`."""

    def wrapped(original: Any, around: Callable[..., Any]) -> Any:
        if isinstance(original, staticmethod):
            return staticmethod(functools.partial(around, original.__func__))
        return lambda self, /, *args, **kwargs: around(self, original, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for owner, name, around in methods:
            stack.enter_context(mock.patch.object(owner, name, wrapped(inspect.getattr_static(owner, name), around)))
        yield


def guarding_misses() -> contextlib.AbstractContextManager[None]:
    """A key or an attribute that was missing must still be missing. Hold Dynamo's lock."""
    return wrapping(
        (ConstDictVariable, "getitem_const_raise_exception_if_absent", _item),
        (UserDefinedObjectVariable, GETATTR, _attribute),
        (PythonModuleVariable, "call_obj_hasattr", _has_attribute),
    )


def _item(variable: Any, original: Callable[..., Any], tx: Any, key: Any) -> Any:
    try:
        return original(variable, tx, key)
    except ObservedKeyError:
        install = variable.install_dict_contains_guard
        takes_one = "key" in inspect.signature(install).parameters  # earlier releases take a list of arguments
        install(tx, dicts.HashableTracker(key) if takes_one else [key])
        raise


def _attribute(variable: Any, original: Callable[..., Any], tx: Any, name: str, *rest: Any) -> Any:
    try:
        return original(variable, tx, name, *rest)
    except ObservedAttributeError:
        _guard_presence(variable, name)
        raise


def _has_attribute(variable: Any, original: Callable[..., Any], tx: Any, name: str) -> Any:
    _guard_presence(variable, name)
    return original(variable, tx, name)


def _guard_presence(variable: Any, name: str) -> None:
    if variable.source is not None:
        install_guard(variable.source.make_guard(functools.partial(GuardBuilder.HASATTR, attr=name)))
