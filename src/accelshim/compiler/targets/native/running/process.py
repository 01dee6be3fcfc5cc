"""What the runtime asks of the operating system and of OpenMP. Where either lacks it, nothing happens."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os

import torch

LARGE_BYTES = 4 << 20

_OMP_PAUSE_SOFT = 1
_HUGE_PAGE = 2 << 20


@functools.cache
def _loaded() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def prefer_huge_pages(tensor: torch.Tensor) -> None:
    """For a large new tensor, whose page faults can cost more than computing it."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        length = (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        _loaded().madvise(ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def return_free_memory() -> None:
    """Give the system the freed memory that malloc keeps, such as what tracing used."""
    if hasattr(_loaded(), "malloc_trim"):
        _loaded().malloc_trim(ctypes.c_size_t(0))


def _end_idle_threads() -> None:
    """OpenMP's threads do not survive a fork, and a child that expects them hangs. We use them for work so small that
    eager would not, so they are ended before a fork; parent and child each start new ones when they need them."""
    if torch.get_num_threads() > 1 and hasattr(_loaded(), "omp_pause_resource_all"):
        _loaded().omp_pause_resource_all(_OMP_PAUSE_SOFT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_idle_threads)
