"""The `unpack` op, spelt in the simple ones. They have no shifts and cannot reinterpret bits, so it divides."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from accelshim.compiler.program.builder import Builder
from accelshim.compiler.program.formats import FORMATS, Bits, Numbers, Term
from accelshim.compiler.program.ir import Value


def unpack(b: Builder, data: Value, scales: Value | None = None, *, format: str, in_half: bool) -> Value:
    """In float32."""
    record = FORMATS[format]
    count = math.prod(data.shape) // record.bytes
    blocks = b.binary("remainder", b.cast(b.reshape(data, (count, record.bytes)), torch.int32), 256)

    def rounded(x: Value) -> Value:
        return b.cast(b.cast(x, torch.float16), torch.float32) if in_half else x

    def for_each_value(term: Term) -> Value:
        x = _float16(b, blocks, term.offset)
        x = x if term.factors is None else rounded(b.mul(x, _numbers(b, blocks, term.factors)))
        spread = b.broadcast(b.reshape(x, (*x.shape, 1)), (*x.shape, record.values // x.shape[1]))
        return b.reshape(spread, (count, record.values))

    values = _numbers(b, blocks, record.codes)
    if record.scale is not None:
        values = rounded(b.mul(values, for_each_value(record.scale)))
    if record.shift is not None:
        values = rounded(b.add(values, for_each_value(record.shift)))
    if record.minimum is not None:
        values = rounded(b.sub(values, for_each_value(record.minimum)))
    if scales is not None:
        spans = b.reshape(values, (*scales.shape, count * record.values // scales.shape[0]))
        values = b.mul(spans, b.reshape(scales, (*scales.shape, 1)))
    return b.reshape(values, (*data.shape[:-1], data.shape[-1] // record.bytes * record.values))


def _table(b: Builder, values: Sequence[float], dtype: torch.dtype) -> Value:
    return b.emit("literal", (), dtype, (len(values),), values=tuple(values))


def _fields(b: Builder, blocks: Value, bits: Bits) -> Value:
    count, shifts = blocks.shape[0], range(0, 8, bits.width)
    runs = b.reshape(b.slice(blocks, 1, bits.offset, bits.size), (count, bits.size // bits.run, 1, bits.run))
    divisors = b.along(_table(b, [1 << shift for shift in shifts], torch.int32), 2, 4)
    fields = b.binary("remainder", b.binary("floor_divide", runs, divisors), 1 << bits.width)
    fields = b.reshape(fields, (count, bits.size * len(shifts)))
    return b.index(fields, [_table(b, bits.pick, torch.int32)], 1, wrap=False) if bits.pick else fields


def _numbers(b: Builder, blocks: Value, numbers: Numbers) -> Value:
    total, *others = (b.mul(_fields(b, blocks, bits), 1 << bits.place) for bits in numbers.parts)
    for part in others:
        total = b.add(total, part)
    if numbers.levels:
        return b.index(_table(b, [*map(float, numbers.levels)], torch.float32), [total], 0, wrap=False)
    if numbers.signed:
        total = b.where(b.binary("ge", total, 128), b.sub(total, 256), total)
    return b.cast(b.sub(total, numbers.zero), torch.float32)


def _float16(b: Builder, blocks: Value, offset: int) -> Value:
    """Its sign and exponent are the top six bits, and give the worth of the last bit."""
    low, high = (b.slice(blocks, 1, offset + byte, 1) for byte in range(2))
    top, fraction = b.binary("floor_divide", high, 4), b.add(low, b.mul(b.binary("remainder", high, 4), 256))
    exponent = b.binary("remainder", top, 32)
    units = [sign * (2.0 ** (max(e, 1) - 25) if e < 31 else math.inf) for sign in (1, -1) for e in range(32)]
    whole = b.cast(b.where(b.binary("eq", exponent, 0), fraction, b.add(fraction, 1024)), torch.float32)
    is_nan = b.binary("bitwise_and", b.binary("eq", exponent, 31), b.binary("ne", fraction, 0))
    return b.where(is_nan, math.nan, b.mul(whole, b.index(_table(b, units, torch.float32), [top], 0, wrap=False)))
