"""The running record from which a report is made. Each decision also goes to the logger "accelshim", once."""

from __future__ import annotations

import collections
import logging
import threading
from collections.abc import Mapping
from typing import Any

from accelshim.base.reasons import Reason

LOG = logging.getLogger("accelshim")
LOG.addHandler(logging.NullHandler())

# Floating-point operations by who does them; the keys are those of `report.SHARES`.
Flops = Mapping[str, int]
Reasons = collections.Counter[tuple[str, str]]  # how often each (where, reason) was met
_MOST_REASONS = 1000  # so that a server's record stops growing


class Ledger:
    """That of one enabled object, or of its model `name`. Threads may share it."""

    def __init__(self, name: str = "") -> None:
        self._lock = threading.Lock()
        self.name = name
        self.adapters: dict[str, str | None] = {}
        self.target: str | None = None
        self.totals: collections.Counter[str] = collections.Counter()
        self.flops: collections.Counter[str] = collections.Counter()
        self.fusions: collections.Counter[str] = collections.Counter()
        self.library_kernels: collections.Counter[str] = collections.Counter()
        self.fallbacks: Reasons = collections.Counter()
        self.notes: Reasons = collections.Counter()
        self.ran_eager: Reasons = collections.Counter()  # those of the fallbacks and notes that made a call eager

    def adapter(self, name: str, skipped: str | None) -> None:
        """Record that an adapter is in force, or why it is not. A later call replaces an earlier one."""
        self.adapters[name] = skipped

    def add(self, name: str, amount: Any = 1, flops: Flops | None = None) -> None:
        """Increase one of `report.COUNTS`, or of the seconds; `flops` is the arithmetic of the call counted."""
        with self._lock:
            self.totals[name] += amount
            if flops:
                for kind in flops:
                    self.flops[kind] += flops[kind]

    def tally(self, counter: collections.Counter[str], counts: Mapping[str, int]) -> None:
        with self._lock:
            counter.update({name: count for name, count in counts.items() if count})

    def note(self, where: str, reason: str) -> None:
        """Record a decision that is no fallback, such as a new trace."""
        if self._is_new(self.notes, (where, reason)):
            LOG.info("%s: %s", where, reason)

    def fallback(self, where: str, reason: str) -> None:
        """Record a region or an op that we meant to compile and did not."""
        if self._is_new(self.fallbacks, (where, reason)):
            LOG.warning("%s was not compiled: %s", where, reason)

    def eager(self, where: str, reason: Reason) -> None:
        """Count a call that ran eager, as a fallback or on purpose."""
        with self._lock:
            self.totals["eager_calls"] += 1
            if (key := (where, reason.text)) in self.ran_eager:
                self.ran_eager[key] += 1
                return
        self._is_new(self.ran_eager, key)
        (self.fallback if reason.cause.is_fallback else self.note)(*key)

    def eager_model_call(self, regions: int, flops: int, seconds: Any) -> None:
        """Count a model call in which everything ran eager, for reasons that are on record."""
        with self._lock:
            self.totals["model_calls"] += 1
            self.totals["eager_calls"] += regions
            self.totals["seconds"] += seconds
            self.flops["eager"] += flops

    def _is_new(self, reasons: Reasons, key: tuple[str, str]) -> bool:
        with self._lock:
            count = reasons[key] = reasons[key] + 1
            if len(reasons) > _MOST_REASONS:
                del reasons[next(iter(reasons))]
        return count == 1
