"""What an adapter is, and how a list of them is applied as one change."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from accelshim.options import Options
from accelshim.report import Ledger

Undo = Callable[[], None]


@dataclasses.dataclass(frozen=True)
class Subject:
    """An enabled pipeline or model. It is held weakly, and an adapter's undo must not hold it strongly either."""

    ref: weakref.ref[Any]
    options: Options
    ledger: Ledger

    @property
    def obj(self) -> Any:
        return self.ref()


@dataclasses.dataclass(frozen=True)
class Adapter:
    """`check` gives a reason to skip, or None, and changes nothing; it may raise. `apply` returns its undo."""

    name: str
    check: Callable[[Subject], str | None]
    apply: Callable[[Subject], Undo]


def apply_all(adapters: Iterable[Adapter], subject: Subject) -> Undo:
    """Check every adapter, then apply those that fit. If one fails, the ones before it are undone."""
    verdicts = [(adapter, adapter.check(subject)) for adapter in adapters]
    with contextlib.ExitStack() as stack:
        for adapter, reason in verdicts:
            subject.ledger.adapter(adapter.name, reason)
            if reason is None:
                stack.callback(adapter.apply(subject))
        return stack.pop_all().close
