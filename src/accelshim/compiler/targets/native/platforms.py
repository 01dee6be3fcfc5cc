"""All that differs between Linux, macOS and Windows on the Python side. csrc/team/platform.h is the C side."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import mmap
import os
import sys
from pathlib import Path

import torch

from accelshim._torch_private import threads as private

WINDOWS = sys.platform == "win32"
LARGE_BYTES = 4 << 20

_OMP_PAUSE_SOFT = 1
_MADV_PAGEOUT = 21
_HUGE_PAGE = 2 << 20
_REUSED_BYTES = 16 << 20


@functools.cache
def _torch_library() -> ctypes.CDLL:
    """Outside Windows, a lookup in it also searches what torch is linked with: its OpenMP runtime and the C library."""
    return ctypes.CDLL("torch_cpu.dll" if WINDOWS else private.extension_file)


def thread_pool() -> int | None:
    """The address of `torch_parallel_for`, if this torch runs it on OpenMP.

    Its other pool is a queue, in which two teams could wait for each other's threads for ever.
    """
    if torch.backends.openmp.is_available() and hasattr(_torch_library(), "torch_parallel_for"):
        return ctypes.cast(_torch_library().torch_parallel_for, ctypes.c_void_p).value
    return None


@functools.cache
def cores() -> int:
    """How many threads of this process can run at once."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    # OMP_PROC_BIND pins this thread to one core, and only the OpenMP runtime remembers the others.
    count = getattr(_torch_library(), "omp_get_num_procs", None)
    return min(count() if count else len(os.sched_getaffinity(0)), cpu_quota())


def cpu_quota(root: Path = Path("/")) -> int:
    """The cores' worth of time that this process's control groups allow, as `docker run --cpus` sets it."""
    limits = [sys.maxsize]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # version 1, or 2
            own = Path(group.lstrip("/"))
            for folder in (root / "sys/fs/cgroup" / controllers / path for path in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError):  # no limit is "max", or -1
                    quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                    limits += [math.ceil(quota / period)] * (quota > 0)
    return min(limits)


def team_size() -> int:
    """As many threads as torch is given, but no more than can run at once: the rest would only take turns."""
    threads = torch.get_num_threads()
    return threads if threads == 1 else min(threads, cores())


def fewer_threads() -> str | None:
    """Why a native call runs on fewer threads than torch's own ops, if it does."""
    threads = torch.get_num_threads()
    if threads > 1 and thread_pool() is None:
        return f"native runs on 1 thread, not on torch's {threads}, because this build of torch has no OpenMP pool"
    if (size := team_size()) < threads:
        return f"native runs on {size} of torch's {threads} threads, because this process may use no more cores"
    return None


def prefer_huge_pages(tensor: torch.Tensor) -> None:
    """For a large new tensor, whose page faults can cost more than computing it."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        length = (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        start = ctypes.c_void_p(tensor.data_ptr() + skipped)
        _torch_library().madvise(start, ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)


def is_mapped_checkpoint(address: int) -> bool:
    """Whether it lies in this process's private mapping of a safetensors file. Only Linux can tell."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, modes, *_, path = line.split(maxsplit=5)
            start, end = (int(part, 16) for part in span.split(b"-"))
            if start <= address < end and modes.endswith(b"p") and path.startswith(b"/"):
                with open(path, "rb") as file:  # a hub's cache names its files by their hashes
                    return file.read(10).endswith(b'{"')
    return False


def page_out(address: int, length: int) -> None:
    """Tells Linux that it may take these pages away. They come back as they were if they are read."""
    skipped = -address % mmap.PAGESIZE
    length = max(length - skipped, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    _torch_library().madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(length), _MADV_PAGEOUT)


def reuse_freed_memory() -> None:
    """Frees a large block, because glibc keeps free memory only up to twice the largest that it has seen freed.

    Otherwise a small model's activations go back to the system after each layer, and the next pays in page faults.
    """
    torch.empty(_REUSED_BYTES, dtype=torch.uint8, device="cpu")


def return_free_memory() -> None:
    """Give the system the freed memory that malloc keeps, such as what tracing used."""
    if hasattr(_torch_library(), "malloc_trim"):
        _torch_library().malloc_trim(ctypes.c_size_t(0))


def _end_idle_threads() -> None:
    """OpenMP's threads do not survive a fork, and a child that expects them hangs. We use them for work so small that
    eager would not, so they are ended before a fork; parent and child each start new ones when they need them."""
    if torch.get_num_threads() > 1 and hasattr(_torch_library(), "omp_pause_resource_all"):
        _torch_library().omp_pause_resource_all(_OMP_PAUSE_SOFT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_idle_threads, after_in_child=cores.cache_clear)
