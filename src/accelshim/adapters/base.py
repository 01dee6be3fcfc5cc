"""What an adapter is, and the one record of which objects have adapters applied."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from accelshim.base import releases
from accelshim.base.errors import AccelError, StrictError
from accelshim.base.ledger import Ledger
from accelshim.base.options import Options
from accelshim.compiler.targets import warn_once

T = TypeVar("T")
Undo = Callable[[], None]


@dataclasses.dataclass(eq=False)
class Subject:
    """An enabled pipeline or model. It is held weakly, and an adapter's undo must not hold it strongly either."""

    ref: weakref.ref[Any]
    options: Options
    ledger: Ledger
    target: str | None = None
    undo: Callable[[], object] = lambda: None
    _kept: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @property
    def obj(self) -> Any:
        return self.ref()

    def kept(self, kind: Callable[[Subject], T]) -> T:
        """What an adapter keeps for this object: the one `kind(self)`, made on first use."""
        return self._kept.get(kind) or self._kept.setdefault(kind, kind(self))


@dataclasses.dataclass(frozen=True)
class Adapter:
    """`check` gives a reason to skip, or None, and changes nothing; it may raise. `apply` returns its undo."""

    name: str
    check: Callable[[Subject], str | None]
    apply: Callable[[Subject], Undo]
    is_reported: bool = True


_lock = threading.RLock()
_subjects: tuple[Subject, ...] = ()  # replaced, never changed, so that a call needs no lock


def subjects() -> tuple[Subject, ...]:
    """The enabled objects, the latest last."""
    return _subjects


def subject_of(obj: Any) -> Subject | None:
    for subject in _subjects:
        if subject.ref() is obj:
            return subject
    return None


def apply_all(adapters: Iterable[Adapter], subject: Subject) -> None:
    """Check every adapter, then apply those that fit, until `subject.undo()` or until the object is collected.

    If one fails, the ones before it are undone.
    """
    verdicts = [(adapter, _or_why_not(adapter, adapter.check, subject)) for adapter in adapters]
    with contextlib.ExitStack() as stack:
        _set_listed(subject, True)
        stack.callback(_set_listed, subject, False)
        for adapter, reason in verdicts:
            if adapter.is_reported:
                subject.ledger.adapter(adapter.name, reason)  # first, since `apply` may say more
            if reason is not None:
                continue
            if isinstance(outcome := _or_why_not(adapter, adapter.apply, subject), str):
                subject.ledger.adapter(adapter.name, outcome)
            else:
                stack.callback(outcome)
        subject.undo = undo = weakref.finalize(subject.obj, stack.pop_all().close)
        undo.atexit = False


def _or_why_not(adapter: Adapter, step: Callable[[Subject], T], subject: Subject) -> T | str:
    """On a release newer than those tested, an adapter that breaks is skipped."""
    try:
        return step(subject)
    except (AttributeError, ImportError, KeyError, TypeError) as error:
        if isinstance(error, AccelError) or not (newer := releases.untested(*releases.NEWEST_TESTED)):
            raise
        reason = f"accelshim was not tested with {' and '.join(newer)}, and its {adapter.name} adapter fails ({error})"
        if subject.options.strict:
            raise StrictError(f"{reason}. Install an earlier release, or a later accelshim.") from error
        warn_once(f"{reason}. It is left out.")
        return reason


def _set_listed(subject: Subject, listed: bool) -> None:
    global _subjects
    with _lock:
        _subjects = (*(each for each in _subjects if each is not subject), *[subject] * listed)
