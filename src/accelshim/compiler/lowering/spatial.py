"""Rules for pooling and resizing. Each works on one dimension at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from accelshim.compiler.lowering.registry import Context, LeaveToLibrary, rule
from accelshim.compiler.program import Value
from accelshim.compiler.program.sizes import dense_strides, hint, same

aten = torch.ops.aten


def _resizing_order(x: Value, shape: Sequence[Any]) -> list[int]:
    """The last dimension is done when the rows are fewest, since only the others move whole rows.

    The order decides the last bits, so it must not depend on the sizes of the call that was traced.
    """
    outer = range(2, len(shape) - 1)
    shrinking = [dim for dim in outer if not statically_known_true(shape[dim] >= x.shape[dim])]
    return [*shrinking, len(shape) - 1, *(dim for dim in reversed(outer) if dim not in shrinking)]


def _nearest(offset: float, b: Context, x: Value, sizes: Sequence[Any], *scales: Any) -> Value:
    """Which neighbour is nearest can turn on the last bit, so this rounds exactly as torch's kernels do."""
    pairs = list(zip(x.shape[2:], b.shape[2:], strict=True))
    factors = tuple(hint(new) // hint(old) for old, new in pairs)
    if all(_repeats(old, new, f, s) for (old, new), f, s in zip(pairs, factors, scales, strict=True)):
        return b.emit("upsample_nearest", (x,), x.dtype, b.shape, factors=factors) if max(factors) > 1 else x
    on_cpu = b.example(0).device.type == "cpu"
    if not on_cpu and any(scale and 1 < scale < 3 and scale != 2 for scale in scales):
        raise LeaveToLibrary("a device's kernel may ignore a scale that keeps or doubles a size")
    for dim in _resizing_order(x, b.shape):
        (old, new), scale = pairs[dim - 2], scales[dim - 2]
        if same(old, new) and scale in (None, 1):
            continue
        step = _step(b, old, new, scale, torch.float32)
        if on_cpu and (scale or x.dtype == torch.float64):
            # The CPU has two kernels. The vectorized one always takes the step in float32, and in the plain mode it
            # ignores a scale that keeps or doubles the size.
            vectorized = step if offset else _step(b, old, new, scale, torch.float32, unscaled=(1, 2))
            general = _step(b, old, new, scale, torch.float64) if x.dtype == torch.float64 else step
            step = b.where(_is_vectorized(b), b.cast(vectorized, general.dtype), general)
        positions = b.mul(b.add(b.cast(b.iota(new), step.dtype), offset), step)
        positions = b.cast(b.cast(positions, torch.float32), torch.int64)
        x = b.index(x, [b.binary("minimum", positions, old - 1)], dim, wrap=False)
    return x


def _repeats(old: Any, new: Any, factor: int, scale: float | None) -> bool:
    """Whether each element is taken `factor` times. With a step that float32 rounds down, as 1 / 41, some are not."""
    if not same(old * factor, new) or scale not in (None, factor):
        return False
    return float(np.float32(1 / factor)) * factor >= 1


def _is_vectorized(b: Context) -> Value:
    """Whether eager takes the CPU's kernel for channels-last input. It also does for a small picture."""
    given = b.example(0)
    order = [0, *range(2, given.ndim), 1]
    strides = zip(given.shape, given.stride(), dense_strides(given.shape, order), strict=True)
    is_last = given.ndim > 3 and all(same(size, 1) or same(actual, wanted) for size, actual, wanted in strides)
    is_wide = b.binary("gt", b.constant(given.shape[1] if is_last else 0, torch.int64), 3)
    if given.ndim != 4:
        return is_wide
    return b.where(is_wide, is_wide, b.binary("le", b.constant(b.shape[2] + b.shape[3], torch.int64), 128))


def _step(
    b: Context, old: Any, new: Any, scale: float | None, dtype: torch.dtype, unscaled: Sequence[int] = ()
) -> Value:
    """How far apart in the input two outputs lie. The scale is ignored where new / old is among `unscaled`."""
    if not scale:
        return b.div(b.constant(old, dtype), new)
    step = b.operand(1 / scale, dtype)
    for ratio in unscaled:  # sizes may be symbols, so this is decided at run time
        step = b.where(b.binary("eq", b.constant(new, torch.int64), ratio * old), b.constant(1 / ratio, dtype), step)
    return step


def _interpolate(taps: int, b: Context, x: Value, sizes: Sequence[Any], align_corners: bool, *scales: Any) -> Value:
    """Linear with 2 taps, and cubic with 4."""
    if not x.dtype.is_floating_point:
        raise LeaveToLibrary("torch resizes bytes in fixed point, which rounds in its own way")
    x = b.widen(x)
    for dim in _resizing_order(x, b.shape):
        old, new, scale = x.shape[dim], b.shape[dim], scales[dim - 2]
        if taps == 2 and same(old, new):
            continue
        positions = b.cast(b.iota(new), x.dtype)
        if align_corners:
            positions = b.mul(positions, b.div(b.constant(old - 1, x.dtype), torch.sym_max(new - 1, 1)))
        else:
            step = _step(b, old, new, scale, x.dtype, unscaled=(1,) if taps == 2 else ())
            positions = b.sub(b.mul(b.add(positions, 0.5), step), 0.5)
        if taps == 2:
            positions = b.binary("maximum", positions, 0.0)
        below = b.binary("minimum", b.unary("floor", positions), old - 1)
        offsets = b.along(b.sub(b.iota(taps), taps // 2 - 1), 0, 2)
        distances = b.unary("abs", b.sub(b.binary("minimum", b.sub(positions, below), 1.0), b.cast(offsets, x.dtype)))
        indices = b.binary("minimum", b.binary("maximum", b.add(b.cast(below, torch.int64), offsets), 0), old - 1)
        weights = b.sub(1.0, distances) if taps == 2 else _cubic(b, distances)
        x = b.emit("resample", (x, indices, weights), x.dtype, (*x.shape[:dim], new, *x.shape[dim + 1 :]), dim=dim)
    return x


def _cubic(b: Context, distance: Value) -> Value:
    """Keys' kernel, with a = -0.75 as in torch."""

    def polynomial(*coefficients: float) -> Value:
        first: Any = coefficients[0]
        return functools.reduce(lambda total, c: b.add(b.mul(distance, total), c), coefficients[1:], first)

    return b.where(b.binary("le", distance, 1.0), polynomial(1.25, -2.25, 0.0, 1.0), polynomial(-0.75, 3.75, -6.0, 3.0))


def _settings(rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> Iterator[tuple[Any, ...]]:
    """For each pooled dimension: its number from the end, and its kernel, stride, padding and dilation."""
    lists = [[item] if isinstance(item, int) else list(item) for item in (kernel, stride or kernel, padding, dilation)]
    return zip(range(-rank, 0), *(item * (rank // len(item)) for item in lists), strict=True)


def _slide(b: Context, how: str, x: Value, fill: Any, dim: int, kernel: int, stride: int, pad: int, gap: int) -> Value:
    """The sum or maximum of each window along `dim`."""
    count, rank = b.shape[dim], len(x.shape)
    beyond = torch.sym_max((count - 1) * stride + (kernel - 1) * gap + 1 - pad - x.shape[dim], 0)
    low, high = ([size if d == dim + rank else 0 for d in range(rank)] for size in (pad, beyond))
    x = b.pad(x, low, high, fill)
    if stride == kernel and gap == 1:
        return _tiles(b, how, b.slice(x, dim, 0, count * kernel), dim, count, kernel)
    taps = [b.slice(x, dim, tap * gap, count, stride) for tap in range(kernel)]
    return functools.reduce(functools.partial(b.binary, "add" if how == "sum" else "maximum"), taps)


def _tiles(b: Context, how: str, x: Value, dim: int, count: Any, size: Any) -> Value:
    dim %= len(x.shape)
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    tiles = b.reshape(x, (*before, count, size, *after))
    return b.reshape(b.reduce(how, tiles, [dim + 1]), (*before, count, *after))


def _max_pool(rank: int, b: Context, x: Value, *args: Any) -> Value:
    lowest = -math.inf if x.dtype.is_floating_point else torch.iinfo(x.dtype).min
    for settings in _settings(rank, *args[:4]):
        x = _slide(b, "max", x, lowest, *settings)
    return x


def _avg_pool(rank: int, b: Context, x: Value, *args: Any) -> Value:
    *geometry, _, count_padding, divisor = args
    x = b.widen(x)
    counts = b.constant(1, torch.int64)
    for dim, kernel, stride, pad, gap in _settings(rank, *geometry):
        starts, margin = b.sub(b.mul(b.iota(b.shape[dim]), stride), pad), pad if count_padding else 0
        ends = b.binary("minimum", b.add(starts, kernel), x.shape[dim] + margin)
        counts = b.mul(b.along(b.sub(ends, b.binary("maximum", starts, -margin)), dim, rank), counts)
        x = _slide(b, "sum", x, 0, dim, kernel, stride, pad, gap)
    by = b.operand(divisor or counts, x.dtype)
    if x.dtype.is_floating_point:
        return b.div(x, by)
    return b.binary("floor_divide", b.sub(x, b.binary("fmod", x, by)), by)


@rule(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _adaptive_avg_pool(b: Context, x: Value, sizes: Sequence[Any]) -> Value:
    x = b.widen(x)
    for dim, new in enumerate(map(int, sizes), -len(sizes)):
        old = x.shape[dim]
        if same(old % new, 0):
            x = b.div(_tiles(b, "sum", x, dim, new, old // new), old // new)
        else:
            spans = [(i * old // new, ((i + 1) * old + new - 1) // new) for i in range(new)]
            x = b.cat([b.mean(b.slice(x, dim, start, end - start), [dim]) for start, end in spans], dim)
    return x


for _rank in (1, 2, 3):
    rule(getattr(aten, f"upsample_nearest{_rank}d").default)(functools.partial(_nearest, 0.0))
    rule(getattr(aten, f"_upsample_nearest_exact{_rank}d").default)(functools.partial(_nearest, 0.5))
    rule(getattr(aten, f"max_pool{_rank}d").default)(functools.partial(_max_pool, _rank))
for _op in (aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d, aten.upsample_bicubic2d):
    rule(_op.default)(functools.partial(_interpolate, 4 if _op is aten.upsample_bicubic2d else 2))
for _rank in (2, 3):
    rule(getattr(aten, f"avg_pool{_rank}d").default)(functools.partial(_avg_pool, _rank))
