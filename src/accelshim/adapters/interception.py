"""Wrapping a method on its class.

Python finds `__call__` on the class, and a wrapper kept on an instance would go into its copies and pickles. So the
class is wrapped, with its signature kept, and each wrapper decides whether the instance at hand is its business.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from accelshim.adapters.base import Undo

Around = Callable[..., Any]

_lock = threading.RLock()  # an undo can run from the garbage collector, while this thread holds the lock
_slots: dict[tuple[type, str], _Slot] = {}


class _Slot:
    """One wrapped method, and what runs around it."""

    def __init__(self, cls: type, name: str) -> None:
        self.users: list[Around] = []
        self.arounds: tuple[Around, ...] = ()  # replaced, never changed, so that a call needs no lock
        self.own = vars(cls).get(name)
        model = getattr(cls, name)

        def inherited(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(super(cls, instance), name)(*args, **kwargs)

        original = functools.wraps(model)(inherited) if self.own is None else model

        @functools.wraps(model)
        def wrapper(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            method = original
            if not torch.compiler.is_dynamo_compiling():
                for around in self.arounds:
                    method = functools.partial(around, method)
            return method(instance, *args, **kwargs)

        self.wrapper = wrapper


def intercept(cls: type, name: str, around: Around) -> Undo:
    """Have `around(original, instance, *args, **kwargs)` run in place of a method, until the returned undo.

    The same `around` runs once however often it was added; a later one runs outside an earlier one. Undos may come in
    any order, and the last leaves the class as it was. Code that Dynamo traces sees the method alone.
    """
    with _lock:
        if (cls, name) not in _slots:
            _slots[cls, name] = _Slot(cls, name)
            setattr(cls, name, _slots[cls, name].wrapper)
        slot = _slots[cls, name]
        slot.users.append(around)
        slot.arounds = tuple(dict.fromkeys(slot.users))
    pending = [around]

    def undo() -> None:
        with _lock:
            if not pending:
                return
            slot.users.remove(pending.pop())
            slot.arounds = tuple(dict.fromkeys(slot.users))
            if slot.users:
                return
            del _slots[cls, name]
            if vars(cls).get(name) is not slot.wrapper:
                return  # somebody has wrapped our wrapper, which from now on does nothing
            if slot.own is None:
                delattr(cls, name)
            else:
                setattr(cls, name, slot.own)

    return undo
