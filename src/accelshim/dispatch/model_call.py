"""One call of a whole model, within which its regions run."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from accelshim.base import progress
from accelshim.base.thread_state import PerThread
from accelshim.compiler.backend import strict_error
from accelshim.compiler.build_queue import WARMING_UP, BuildQueue
from accelshim.dispatch.meter import Meter
from accelshim.dispatch.model_state import ModelState


@dataclasses.dataclass
class ModelCall:
    queue: BuildQueue | None  # in a warm-up, for the builds that its regions need
    arithmetic: int = 0  # done by compiled regions
    refused: list[tuple[str, str]] = dataclasses.field(default_factory=list)  # the fallbacks, in strict mode


MODEL_CALL: PerThread[ModelCall | None] = PerThread(None)


def as_model_call(state: ModelState, run: Callable[[], Any]) -> Any:
    """Count `run` as one call of the model, show the progress of its compiles, and raise once for all its fallbacks."""
    ledger, call = state.compiler.ledger, ModelCall(BuildQueue() if WARMING_UP.value else None)
    meter = Meter() if state.changed else None
    state.changed = False
    with progress.showing():
        with MODEL_CALL.set_to(call), meter or contextlib.nullcontext():
            result = run()
        if call.queue is not None:
            call.queue.run()
    if meter is not None:
        ledger.arithmetic = call.arithmetic, meter.eager
    if call.refused:
        raise strict_error(call.refused)
    ledger.add("model_calls")
    return result
