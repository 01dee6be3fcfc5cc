"""The functions of csrc/sampling/sampling.h."""

from __future__ import annotations

import ctypes
import functools

from accelshim.base.errors import CompileError, UnavailableError
from accelshim.compiler.targets.native.running import libraries

_POINTER, _NUMBER, _FLOAT = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float


class Kernels:
    def __init__(self, library: ctypes.CDLL) -> None:
        of_rows = functools.partial(ctypes.CFUNCTYPE, _NUMBER, _POINTER, _NUMBER, _NUMBER)
        of_top_p = functools.partial(ctypes.CFUNCTYPE, _NUMBER, _POINTER, _NUMBER, _FLOAT, _NUMBER, _FLOAT)
        self.penalize = of_rows(_POINTER, _NUMBER, _POINTER, _FLOAT)(("as_penalize", library))
        self.divide = of_rows(_FLOAT)(("as_divide", library))
        self.top_k = of_rows(_NUMBER, _FLOAT)(("as_top_k", library))
        self.top_p = of_top_p()(("as_top_p", library))
        self.sorted_top_p = of_top_p(_POINTER, _POINTER)(("as_sorted_top_p", library))
        self.min_p = of_rows(_POINTER, _FLOAT, _FLOAT)(("as_min_p", library))
        self.draw = of_rows(_POINTER, _POINTER, _POINTER)(("as_draw", library))
        self.mutex_bytes: int = ctypes.CFUNCTYPE(_NUMBER)(("as_mutex_bytes", library))()


@functools.cache
def load() -> Kernels | None:
    try:
        return Kernels(libraries.open_kernels())
    except (CompileError, UnavailableError):
        return None
