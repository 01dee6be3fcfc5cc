"""Opens the libraries of kernels: a wheel's own, or those that a checkout builds."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path

import filelock

from accelshim.base import sources
from accelshim.base.errors import CompileError
from accelshim.compiler.targets.native import cpu, platforms
from accelshim.compiler.targets.native.library import checkout
from accelshim.compiler.targets.native.library.contents import KERNELS, SHIPPED, path_of
from accelshim.compiler.targets.native.library.systems import InstructionSet, this_system


def find(library: str, instructions: InstructionSet) -> Path:
    """Its file. Only a checkout may have to build that, and raise CompileError or UnavailableError."""
    if not sources.is_checkout():
        return SHIPPED / path_of(library, instructions, this_system())
    if not (path := checkout.path(library, instructions)).exists():
        try:
            with filelock.FileLock(checkout.FOLDER / f"{path.name}.lock"):
                if not path.exists():  # another process may have built it meanwhile
                    checkout.build(library, instructions)
        except OSError as error:
            raise CompileError(f"This checkout cannot keep its kernels in {checkout.FOLDER}: {error}") from error
    return path


@functools.cache
def load(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise CompileError(f"The kernels could not be loaded: {error}. Install accelshim again.") from error


@functools.cache
def _load_kernels(path: Path) -> ctypes.CDLL:
    kernels = load(path)
    kernels.as_use_pool(ctypes.c_void_p(platforms.thread_pool()))
    kernels.as_use_caches(*map(ctypes.c_int64, cpu.cache_sizes()))
    platforms.reuse_freed_memory()
    return kernels


def open_kernels(instructions: InstructionSet | None = None) -> ctypes.CDLL:
    """By default, the best that this CPU runs."""
    return _load_kernels(find(KERNELS, instructions or cpu.instruction_set()))
