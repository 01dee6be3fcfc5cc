"""Why a region is traced again, in words."""

from __future__ import annotations

from typing import Any

from accelshim.dispatch.traces import Trace


def why_traced_again(previous: Trace, conditions: dict[str, str], changes: list[Any]) -> str:
    before = {**previous.environment, **previous.settings}
    for name in conditions | before:
        was, now = (values.get(name, "as by default") for values in (before, conditions))
        if was != now:
            return f"traced again: {name} was {was} and is {now}"
    return f"traced again: {previous.guards.explain(changes) if changes else 'its program had left the cache'}"
