"""Stretches of a call in which no code runs that could change a model, so that what was checked once stays true."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

from accelshim.base.thread_state import PerThread

_checked: PerThread[dict[Hashable, Any] | None] = PerThread(None)  # the answers that `modules_unchanged` keeps


def modules_unchanged() -> contextlib.AbstractContextManager[None]:
    """A promise that no code which could change a module or a global runs in this block, such as a decoding loop.

    Each region then checks its guards on those once, and the guards on its arguments at every call.
    """
    return _checked.set_to({})


def modules_may_change() -> contextlib.AbstractContextManager[None]:
    """Around code that `modules_unchanged` does not vouch for. What was checked before it is checked again after it."""
    if checked := _checked.get():
        checked.clear()
    return _checked.set_to(None)


def once_while_unchanged(key: Hashable, check: Callable[[Any], Any], subject: Any) -> Any:
    """`check(subject)`. Within `modules_unchanged` its first answer is kept, be it a miss."""
    if (checked := _checked.get()) is None:
        return check(subject)
    if (answer := checked.get(key, ...)) is ...:
        answer = checked[key] = check(subject)
    return answer
