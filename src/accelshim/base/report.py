"""What compiled, what did not and why, and what it cost."""

from __future__ import annotations

import collections
import copy
import dataclasses
import math
import threading
from collections.abc import Iterable, Mapping
from typing import Any

COUNTS = ("model_calls", "compiled_calls", "eager_calls", "traces", "builds", "cache_hits")
_MOST_REASONS = 1000  # so that a server's record stops growing
_MOST_PRINTED = 12


@dataclasses.dataclass(eq=False)
class Timing:
    """One built program beside the eager code that it replaces. Times are the best seen, or infinite."""

    arithmetic: int
    calls: int = 0
    seconds: float = math.inf
    eager_seconds: float = math.inf


class Ledger:
    """The running record of one enabled object, or of one of its models. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.adapters: dict[str, str | None] = {}
        self.target: str | None = None
        self.totals: collections.Counter[str] = collections.Counter()
        self.fusions: collections.Counter[str] = collections.Counter()
        self.library_kernels: collections.Counter[str] = collections.Counter()
        self.fallbacks: collections.Counter[tuple[str, str]] = collections.Counter()
        self.notes: collections.Counter[tuple[str, str]] = collections.Counter()
        self.timings: collections.deque[Timing] = collections.deque(maxlen=_MOST_REASONS)
        self.arithmetic = (0, 0)  # inside compiled regions and outside them, in the last call that was metered

    def adapter(self, name: str, skipped: str | None) -> None:
        """Record that an adapter is in force, or why it is not. The last word counts."""
        self.adapters[name] = skipped

    def add(self, name: str, amount: Any = 1) -> None:
        """Increase one of COUNTS, or "compile_seconds"."""
        with self._lock:
            self.totals[name] += amount

    def tally(self, counter: collections.Counter[str], counts: Mapping[str, int]) -> None:
        with self._lock:
            counter.update({name: count for name, count in counts.items() if count})

    def note(self, where: str, reason: str) -> None:
        """Record a decision that is no fallback: a call left eager on purpose, a recompile, a miss."""
        self._record(self.notes, where, reason)

    def fallback(self, where: str, reason: str) -> None:
        """Record a region or an op that we meant to compile and did not."""
        self._record(self.fallbacks, where, reason)

    def _record(self, reasons: collections.Counter[tuple[str, str]], where: str, reason: str) -> None:
        with self._lock:
            reasons[where, reason] += 1
            if len(reasons) > _MOST_REASONS:
                del reasons[next(iter(reasons))]

    def payback_calls(self) -> float | None:
        """Model calls after which the compile has paid for itself: infinite if it never does, None if unknown.

        Programs that were timed beside eager stand for the others, in proportion to their arithmetic.
        """
        timings = list(self.timings)
        timed = [t for t in timings if math.isfinite(t.seconds + t.eager_seconds)]
        if not timed or not self.totals["model_calls"]:
            return None
        saved = sum(t.calls * (t.eager_seconds - t.seconds) for t in timed)
        if work := sum(t.calls * t.arithmetic for t in timed):
            saved *= sum(t.calls * t.arithmetic for t in timings) / work
        return self.totals["compile_seconds"] * self.totals["model_calls"] / saved if saved > 0 else math.inf


class Report:
    """A snapshot. Print it, or take `to_dict()`."""

    def __init__(self, device: str, target: str | None, ledgers: Iterable[Ledger]) -> None:
        """`ledgers` are the object's own, and then those of its models."""
        ledgers = list(ledgers)

        def merged(field: str) -> collections.Counter[Any]:
            return sum((collections.Counter(dict(getattr(ledger, field))) for ledger in ledgers), collections.Counter())

        def reasons(field: str) -> list[dict[str, str]]:
            return [{"where": where, "reason": reason} for where, reason in merged(field)]

        totals, adapters = merged("totals"), dict(ledgers[0].adapters)
        busiest = max(ledgers, key=lambda ledger: ledger.totals["model_calls"])  # in a pipeline, the denoiser
        inside, outside = busiest.arithmetic
        self._payback = payback = busiest.payback_calls()
        self._data: dict[str, Any] = {
            "device": device,
            "target": busiest.target or target,
            "adapters": [name for name, skipped in adapters.items() if skipped is None],
            "skipped_adapters": {name: skipped for name, skipped in adapters.items() if skipped is not None},
            **{name: totals[name] for name in COUNTS},
            "fusions": dict(merged("fusions")),
            "library_kernels": dict(merged("library_kernels")),
            "compiled_share": inside / (inside + outside) if inside + outside else None,
            "fallbacks": reasons("fallbacks"),
            "notes": reasons("notes"),
            "compile_seconds": float(totals["compile_seconds"]),
            "payback_calls": math.ceil(payback) if payback is not None and math.isfinite(payback) else None,
        }

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, ready for JSON."""
        return copy.deepcopy(self._data)

    def __str__(self) -> str:
        data = self._data
        share = data["compiled_share"]
        cost = "{compile_seconds:.1f} s: {traces} traces, {builds} builds, {cache_hits} cache hits".format(**data)
        rows = [
            ("device", [data["device"]]),
            ("target", [data["target"] or "none: compiling is off"]),
            ("adapters", [", ".join(data["adapters"]) or "none needed"]),
            ("region calls", [f"{data['compiled_calls']} compiled, {data['eager_calls']} eager"]),
            ("arithmetic", ["not measured yet" if share is None else f"{share:.1%} inside compiled regions"]),
            ("compiling", [cost]),
            ("pays for itself", [self._payback_text()]),
            ("fusions", [_counts(data["fusions"])]),
            ("library kernels", [_counts(data["library_kernels"])]),
            ("fallbacks", _reasons(data["fallbacks"])),
            ("notes", _reasons(data["notes"])),
        ]
        lines = ["accelshim report"]
        for title, values in rows:
            lines += [f"  {title * (index == 0):<17}{value}" for index, value in enumerate(values)]
        return "\n".join(lines)

    __repr__ = __str__

    def _payback_text(self) -> str:
        if self._payback is None:
            return "not measured; `accelshim bench` times it"
        if math.isinf(self._payback):
            return "never, by the calls so far: they were no faster than eager"
        return f"after about {self._data['payback_calls']} model calls (estimated from single timings)"


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in sorted(counts.items())) or "none"


def _reasons(entries: Iterable[Mapping[str, str]]) -> list[str]:
    """A line for each reason, with the first place where it applies."""
    places = collections.defaultdict(list)
    for entry in entries:
        places[entry["reason"]].append(entry["where"])
    lines = [
        f"{where[0]}{f' and {len(where) - 1} more' * (len(where) > 1)}: {reason}" for reason, where in places.items()
    ]
    if len(lines) > _MOST_PRINTED:
        lines[_MOST_PRINTED:] = [f"and {len(lines) - _MOST_PRINTED} more, in to_dict()"]
    return lines or ["none"]
