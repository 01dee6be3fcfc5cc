"""What one thread knows during one call of a model."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any


@dataclasses.dataclass
class Step:
    arithmetic: int = 0  # done by compiled regions
    refused: list[tuple[str, str]] = dataclasses.field(default_factory=list)  # the fallbacks, in strict mode


class _Local(threading.local):
    step: Step | None = None
    eager = False
    unchanged: dict[Any, Any] | None = None
    warming_up = False
    jobs: dict[Any, Any] | None = None  # builds that are put off; see `parallel`


current = _Local()


@contextlib.contextmanager
def setting(name: str, value: Any) -> Iterator[Any]:
    before = getattr(current, name)
    setattr(current, name, value)
    try:
        yield value
    finally:
        setattr(current, name, before)


def model_call() -> contextlib.AbstractContextManager[Step]:
    return setting("step", Step())


def all_eager() -> contextlib.AbstractContextManager[bool]:
    """Every region runs its own code, and records nothing."""
    return setting("eager", True)


def modules_unchanged() -> contextlib.AbstractContextManager[Any]:
    """A promise that no code which could change a module or a global runs in this block, such as a decoding loop.

    Each region then checks those facts once, and the facts about its arguments at every call. That what it writes to
    shares no memory with its other inputs is checked once too.
    """
    return setting("unchanged", {})
