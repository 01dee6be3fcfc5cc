"""The marker of the mode in which the adapters repair eager torch calls, and a way to step outside it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch.overrides import TorchFunctionMode

from accelshim._torch_private import devices as private


class RepairMode(TorchFunctionMode):
    """Compiled regions run outside this mode: graph passes do the same repairs there."""


def repairs_active() -> bool:
    return private.function_mode_count() > 0 and any(isinstance(m, RepairMode) for m in private.function_modes())


def outside_repairs() -> contextlib.AbstractContextManager[None]:
    """Take every `RepairMode` off this thread's stack for a while. Other modes stay, in their order."""
    return _lifted() if repairs_active() else _NOTHING


_NOTHING = contextlib.nullcontext()


@contextlib.contextmanager
def _lifted() -> Iterator[None]:
    before = private.function_modes()
    _set_stack([mode for mode in before if not isinstance(mode, RepairMode)])
    try:
        with literals_on_host():
            yield
    finally:
        _set_stack(before)


@contextlib.contextmanager
def literals_on_host() -> Iterator[None]:
    """Have `torch.tensor(data, device=...)` build on the host and then copy, so that a trace or a mode sees the copy.

    Otherwise even a trace allocates the real tensor, in a dtype that the device may lack.
    """
    before = private.lifts_on_host()
    private.set_lifts_on_host(True)
    try:
        yield
    finally:
        private.set_lifts_on_host(before)


def _set_stack(modes: list[TorchFunctionMode]) -> None:
    for _ in range(private.function_mode_count()):
        private.pop_function_mode()
    for mode in modes:
        private.push_function_mode(mode)
