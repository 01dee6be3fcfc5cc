"""What compiled, what did not and why, and what it cost."""

from __future__ import annotations

import collections
import threading


class Ledger:
    """The running record of one enabled object. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.adapters: dict[str, str | None] = {}
        self.notes: collections.Counter[tuple[str, str]] = collections.Counter()

    def adapter(self, name: str, skipped: str | None) -> None:
        """Record that an adapter is in force, or why it is not. The last word counts."""
        self.adapters[name] = skipped

    def note(self, where: str, reason: str) -> None:
        """Record a decision that is no fallback: a call left eager on purpose, a recompile, a miss."""
        with self._lock:
            self.notes[where, reason] += 1
