"""Tell a scheduler that a run starts at its first timestep, when that is certain.

Left to itself it searches its timesteps for the one it is given. That is a sync, and if the first timestep is repeated
it finds the second and runs off the end. But a run may start midway, so the index is never assumed.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from accelshim.adapters.base import Subject
from accelshim.adapters.components import schedulers
from accelshim.adapters.repairs.calls import Call, Repair, current_call
from accelshim.devices import Device


def _skip(subject: Subject, device: Device) -> str | None:
    return None if schedulers(subject.obj) else "there is no scheduler"


def _begin(call: Call) -> None:
    for cls in {type(scheduler) for scheduler in schedulers(call.target)}:
        if hasattr(cls, "set_begin_index"):
            call.intercept(cls, "scale_model_input", _from_index_zero, optional=True)
            call.intercept(cls, "step", _from_index_zero)
        else:
            call.exits.enter_context(_lend_method(cls, call))


def _from_index_zero(original: Any, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    unset = getattr(scheduler, "begin_index", 0) is None and getattr(scheduler, "step_index", 0) is None
    if not unset or not any(_is_first_timestep(value, scheduler.timesteps) for value in (*args, *kwargs.values())):
        return original(scheduler, *args, **kwargs)
    # Only for this one method, which fixes the step index: `add_noise` acts otherwise once a begin index is set.
    scheduler.set_begin_index(0)
    try:
        return original(scheduler, *args, **kwargs)
    finally:
        scheduler.set_begin_index(None)


def _is_first_timestep(value: Any, timesteps: Any) -> bool:
    """Compared by address: a later timestep may have the same value, and reading values would be a sync."""
    if not isinstance(value, torch.Tensor) or not isinstance(timesteps, torch.Tensor):
        return False
    return value.dim() == 0 and value.device == timesteps.device and value.data_ptr() == timesteps.data_ptr()


class _LentMethod:
    """A `set_begin_index` that does nothing, and that only the calls which borrowed it can see.

    Some pipelines call the method without asking whether it exists. A scheduler that lacks it keeps no index.
    """

    def __init__(self) -> None:
        self.borrowers: list[Call] = []

    def __get__(self, scheduler: Any, cls: type | None = None) -> Any:
        if scheduler is None or current_call() not in self.borrowers:
            raise AttributeError("set_begin_index")
        return lambda begin_index=0: None


_lock = threading.Lock()


@contextlib.contextmanager
def _lend_method(cls: Any, call: Call) -> Iterator[None]:
    with _lock:
        if "set_begin_index" not in vars(cls):
            cls.set_begin_index = _LentMethod()
        method = vars(cls)["set_begin_index"]
        method.borrowers.append(call)
    try:
        yield
    finally:
        with _lock:
            method.borrowers.remove(call)
            if not method.borrowers:
                del cls.set_begin_index


BEGIN_INDEX = Repair("begin_index", _skip, _begin).adapter()
