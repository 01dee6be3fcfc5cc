"""Each native kernel beside torch's, in Markdown: `python -m benchmarks.native_kernels [WORD ...]`.

Words choose the rows whose names contain one. The caches are emptied before every call, since a model's weights come
from main memory too. Ours is the time inside the kernels, and torch's is the whole call. The best round counts.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from accelshim.base.compare import relative_error
from accelshim.cli.contest import timed
from accelshim.compiler.targets import native
from benchmarks import machine

_FLUSH_FLOATS = 32_000_000


class Case(NamedTuple):
    model: Callable[..., torch.Tensor]
    inputs: list[torch.Tensor]
    reads: int = 0  # bytes, where memory is the limit


def matmul(m: int, k: int, n: int, dtype: torch.dtype = torch.float32, transposed: bool = False) -> Case:
    weight = torch.randn(k, n, dtype=dtype) if transposed else torch.randn(n, k, dtype=dtype).T
    return Case(lambda a, b: a @ b, [torch.randn(m, k, dtype=dtype), weight], weight.nbytes if m <= 8 else 0)


def conv(size: int, channels: int, stride: int = 1, before: Callable[[int], list[nn.Module]] = lambda _: []) -> Case:
    model = nn.Sequential(*before(channels), nn.Conv2d(channels, channels, 3, stride, 1))
    return Case(model, [torch.randn(1, channels, size, size).contiguous(memory_format=torch.channels_last)])


def attention(
    heads: int, kv_heads: int, queries: int, keys: int, depth: int, dtype: torch.dtype = torch.float32
) -> Case:
    query = torch.randn(1, heads, queries, depth, dtype=dtype)
    key, value = torch.randn(2, 1, kv_heads, keys, depth, dtype=dtype)
    reads = 2 * key.nbytes if queries == 1 else 0
    return Case(lambda *inputs: F.scaled_dot_product_attention(*inputs, enable_gqa=True), [query, key, value], reads)


def _normed(channels: int) -> list[nn.Module]:
    return [nn.GroupNorm(32, channels), nn.SiLU()]


CASES: dict[str, Callable[[], Case]] = {
    "matmul 512 x 1152 x 4608": partial(matmul, 512, 1152, 4608),
    "matmul 320 x 3072 x 3072": partial(matmul, 320, 3072, 3072),
    "matmul 77 x 2048 x 2560": partial(matmul, 77, 2048, 2560),
    "matmul 64 x 1280 x 5120": partial(matmul, 64, 1280, 5120),
    "matmul 1001 x 777 x 1003": partial(matmul, 1001, 777, 1003),
    "matmul 512 x 1152 x 4608, bf16": partial(matmul, 512, 1152, 4608, torch.bfloat16),
    "matmul 1 x 2048 x 8192": partial(matmul, 1, 2048, 8192),
    "matmul 1 x 2048 x 8192, bf16": partial(matmul, 1, 2048, 8192, torch.bfloat16),
    "matmul 1 x 2048 x 8192, fp16": partial(matmul, 1, 2048, 8192, torch.float16),
    "matmul 1 x 2048 x 8192, GPT-2's layout": partial(matmul, 1, 2048, 8192, transposed=True),
    "matmul 8 x 2048 x 8192": partial(matmul, 8, 2048, 8192),
    "matmul 8 x 2048 x 8192, bf16": partial(matmul, 8, 2048, 8192, torch.bfloat16),
    "conv 128 px, 128 channels, GroupNorm and SiLU": partial(conv, 128, 128, before=_normed),
    "conv 32 px, 512 channels": partial(conv, 32, 512),
    "conv 32 px, 512 channels, upsampled": partial(conv, 32, 512, before=lambda _: [nn.Upsample(scale_factor=2)]),
    "conv 8 px, 1280 channels": partial(conv, 8, 1280),
    "conv 64 px, 320 channels, stride 2": partial(conv, 64, 320, 2),
    "attention 32 heads of 72, 256 tokens": partial(attention, 32, 32, 256, 256, 72),
    "attention 8 heads of 40, 2048 tokens": partial(attention, 8, 8, 2048, 2048, 40),
    "attention 8 heads of 128, 2048 tokens": partial(attention, 8, 8, 2048, 2048, 128),
    "attention 8 heads of 128, 2048 tokens, bf16": partial(attention, 8, 8, 2048, 2048, 128, torch.bfloat16),
    "attention 32 heads of 128 on 8, 1 query, 2048 keys": partial(attention, 32, 8, 1, 2048, 128),
}


@torch.no_grad()
def measure(case: Case, rounds: int) -> str:
    torch.compiler.reset()
    options = {"target": "native", "strict": True, "disable": ["native_autotune"]}
    ours, flush = torch.compile(case.model, backend="accelshim", options=options), torch.ones(_FLUSH_FLOATS)
    error = relative_error(ours(*case.inputs), case.model(*case.inputs))
    theirs = seconds = math.inf
    for _ in range(rounds):
        flush.sum()
        theirs = min(theirs, timed(lambda: case.model(*case.inputs))[1])
        flush.sum()
        with native.profile() as profile:
            ours(*case.inputs)
        seconds = min(seconds, sum(profile.seconds.values()))
    work, unit = (case.reads, "GB/s") if case.reads else (sum(profile.flops.values()), "GFLOP/s")
    rates = f"{unit} | {work / theirs / 1e9:.0f} | {work / seconds / 1e9:.0f}"
    return f"{rates} | {theirs / seconds:.2f}x | {error:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    names = [name for name in CASES if not args.words or any(word in name for word in args.words)]
    if not names or args.rounds < 1:
        parser.error("no row's name contains any of these words" if not names else "--rounds must be at least 1")
    print(f"{torch.get_num_threads()} threads: {machine.fma_peak():.0f} GFLOP/s, {machine.read_bandwidth():.0f} GB/s\n")
    print("| Kernel | Unit | torch | accelshim | Speed-up | Difference |\n|---|---|---|---|---|---|")
    for name in names:
        print(f"| {name} | {measure(CASES[name](), args.rounds)} |", flush=True)


if __name__ == "__main__":
    main()
