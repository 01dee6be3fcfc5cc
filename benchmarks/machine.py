"""What this machine can do at best, on as many threads as torch uses: `python -m benchmarks.machine`."""

from __future__ import annotations

import ctypes
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import torch

from accelshim.compiler.targets.native.cpu import instruction_set, integer_dot
from accelshim.compiler.targets.native.library import checkout
from accelshim.compiler.targets.native.library.microkernels import INT8
from accelshim.compiler.targets.native.running import libraries

_ROUNDS = 5_000_000
_READ_BYTES = 1_000_000_000  # far more than any cache holds
_ATTEMPTS = 10


@functools.cache
def _library() -> ctypes.CDLL:
    kernel = INT8[integer_dot() or "dotprod"]  # with i8mm, the peak is still that of the dot product
    dot = f"#define AS_DOT AS_DOT_{(kernel.for_small_values or kernel).dot.upper()}\n"
    sources, instructions = {"machine.c": dot + Path(__file__).with_suffix(".c").read_text()}, instruction_set()
    checkout.local_toolchain().build(sources, instructions.flags, path := checkout.path("machine", instructions))
    return libraries.load(path)


def _seconds(work: Callable[[int], object], threads: int) -> list[float]:
    found = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_ATTEMPTS):
            start = time.perf_counter()
            list(pool.map(work, range(threads)))
            found.append(time.perf_counter() - start)
    return found


def fma_peak() -> float:
    """GFLOP/s of float32 multiply-adds in registers."""
    library, threads = _library(), torch.get_num_threads()
    seconds = min(_seconds(lambda _: library.multiply_add(ctypes.c_int64(_ROUNDS), ctypes.c_float(0.5)), threads))
    return threads * _ROUNDS * library.flops_per_round() / seconds / 1e9


def int8_peak() -> float:
    """GOP/s of the int8 matmul's multiply-adds, in registers."""
    library, threads = _library(), torch.get_num_threads()
    seconds = min(_seconds(lambda _: library.integer_dots(ctypes.c_int64(_ROUNDS), 3), threads))
    return threads * _ROUNDS * library.integer_ops_per_round() / seconds / 1e9


def read_bandwidth() -> float:
    """GB/s of reading a tensor from main memory. It is the median, since neighbours take a share that varies."""
    library, threads = _library(), torch.get_num_threads()
    parts = torch.ones(threads, _READ_BYTES // 256 // threads * 64)  # each stream starts on a cache line

    def read(thread: int) -> None:
        library.read_all(ctypes.c_void_p(parts[thread].data_ptr()), ctypes.c_int64(parts.shape[1]))

    return parts.nbytes / median(_seconds(read, threads)) / 1e9


if __name__ == "__main__":
    print(f"{torch.get_num_threads()} threads: {fma_peak():.0f} GFLOP/s, {read_bandwidth():.1f} GB/s")
