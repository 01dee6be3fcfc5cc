"""A value of which each thread, greenlet and asyncio task has its own. Each is declared in the module that uses it."""

from __future__ import annotations

import contextvars
import operator
from typing import Generic, TypeVar

T = TypeVar("T")


class PerThread(Generic[T]):
    def __init__(self, default: T) -> None:
        self._variable = contextvars.ContextVar("accelshim", default=default)
        self.get, self.set = self._variable.get, self._variable.set

    # It is read dozens of times in each model call, and this way no Python function runs.
    value: T = property(operator.methodcaller("get"), lambda self, value: self.set(value))  # type: ignore[assignment]

    def set_to(self, value: T) -> _Setting[T]:
        """A context manager that sets the value, and restores the old one."""
        return _Setting(self, value)


class _Setting(Generic[T]):
    """A class, since it is entered at every model call, where `contextmanager` would take three times as long."""

    __slots__ = ("_other", "_variable")

    def __init__(self, variable: PerThread[T], value: T) -> None:
        self._variable, self._other = variable, value

    def __enter__(self) -> None:
        value, self._other = self._other, self._variable.get()
        self._variable.set(value)

    def __exit__(self, *error: object) -> None:
        self._variable.set(self._other)
