"""The marker of the mode in which the adapters repair eager torch calls, and a way to step outside it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch.overrides import TorchFunctionMode

from accelshim._torch_private import devices as private


class RepairMode(TorchFunctionMode):
    """Compiled regions run outside this mode: graph passes do the same repairs there."""


_NOTHING = contextlib.nullcontext()


def outside_modes(*kinds: type[TorchFunctionMode]) -> contextlib.AbstractContextManager[None]:
    """Take the function modes of these kinds off this thread's stack for a while. Others stay, in their order."""
    return _lifted(kinds) if private.function_mode_count() else _NOTHING


@contextlib.contextmanager
def _lifted(kinds: tuple[type[TorchFunctionMode], ...]) -> Iterator[None]:
    before = private.function_modes()
    _set_stack([mode for mode in before if not isinstance(mode, kinds)])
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
