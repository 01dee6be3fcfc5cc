"""A program is functional: it would not see its own write to one input through another that shares the memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from accelshim.base.errors import CompileError
from accelshim.compiler.executor import Compiled


def check_overlap(compiled: Compiled, args: Sequence[Any]) -> None:
    memory = [tensor.untyped_storage().data_ptr() for tensor in compiled.binding.inputs(args)]
    written = {memory[i] for i in compiled.updated} - {0}
    if sum(map(written.__contains__, memory)) > len(written):
        raise CompileError("it writes to a tensor that shares memory with another one that it uses")
