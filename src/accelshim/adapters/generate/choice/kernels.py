"""The functions of csrc/sampling.h."""

from __future__ import annotations

import ctypes
import functools

from accelshim.base.errors import CompileError, UnavailableError
from accelshim.compiler.targets.native.running import libraries

_POINTER, _NUMBER, _FLOAT = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float


class Kernels:
    """All but `mutex_bytes` begin with the address of a matrix, its rows and its columns."""

    def __init__(self, library: ctypes.CDLL) -> None:
        signature = functools.partial(ctypes.CFUNCTYPE, _NUMBER, _POINTER, _NUMBER, _NUMBER)
        self.penalize = signature(_POINTER, _NUMBER, _POINTER, _FLOAT)(("as_penalize", library))
        self.divide = signature(_FLOAT)(("as_divide", library))
        self.top_k = signature(_NUMBER, _FLOAT)(("as_top_k", library))
        self.top_p = signature(_POINTER, _POINTER, _FLOAT, _NUMBER, _FLOAT)(("as_top_p", library))
        self.min_p = signature(_POINTER, _FLOAT, _FLOAT)(("as_min_p", library))
        self.draw = signature(_POINTER, _POINTER, _POINTER)(("as_draw", library))
        self.mutex_bytes: int = ctypes.CFUNCTYPE(_NUMBER)(("as_mutex_bytes", library))()


@functools.cache
def load() -> Kernels | None:
    try:
        return Kernels(libraries.open_kernels())
    except (CompileError, UnavailableError):
        return None
