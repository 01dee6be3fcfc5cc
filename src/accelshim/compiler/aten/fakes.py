"""The conditions under which operators are run on fake tensors."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from accelshim._torch_private import aten as private
from accelshim.compiler.program.sizes import SYMBOLIC


@contextlib.contextmanager
def quiet_fakes() -> Iterator[None]:
    """torch logs a traceback for each fake call that raises. We report those, so this thread's are dropped."""
    thread = threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        return record.thread != thread or not record.exc_info

    private.fake_log.addFilter(passes)
    try:
        yield
    finally:
        private.fake_log.removeFilter(passes)


@contextlib.contextmanager
def on_fakes(inputs: Sequence[Any]) -> Iterator[None]:
    """Around anything that computes on a graph of these inputs. Only torch's Python shape rules take symbolic sizes."""
    symbolic = any(isinstance(item, SYMBOLIC) for item in inputs)
    with quiet_fakes(), private.enable_python_dispatcher() if symbolic else contextlib.nullcontext():
        yield
