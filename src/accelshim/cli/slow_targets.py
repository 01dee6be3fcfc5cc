"""What `accelshim bench` found to be slower than eager, kept in the cache so that `doctor` can repeat it."""

from __future__ import annotations

import json

from accelshim.store.cache import Cache

_ENTRY = ("bench", "slower than eager")


def remember(cache: Cache, case: str, speed_up: float) -> None:
    """The latest measurement of a case replaces the one before, so a cured slowdown is forgotten."""
    with cache.lock(*_ENTRY):
        before = recall(cache)
        after = {name: ratio for name, ratio in {**before, case: speed_up}.items() if ratio < 1}
        if after != before:
            cache.put(*_ENTRY, json.dumps(after).encode())


def recall(cache: Cache) -> dict[str, float]:
    return dict(json.loads(cache.get(*_ENTRY) or b"{}"))


def warning(case: str, speed_up: float) -> str:
    return f"Slower than eager: {case} ran at {speed_up:.2f}x of eager's speed. Try another target, or compile=False."
