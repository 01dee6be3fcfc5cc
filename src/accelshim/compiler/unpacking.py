"""The values of a quantized weight, by torch's own ops on any device."""

from __future__ import annotations

import torch
from torch import Tensor

from accelshim.compiler.program.formats import FORMATS, Bits, Numbers, Term


def unpacked(data: Tensor, scales: Tensor | None, format: str, in_half: bool, dtype: torch.dtype) -> Tensor:
    """What a program's `unpack` means; see program/ops.py."""
    record, wide = FORMATS[format], torch.float16 if in_half else torch.float32
    blocks = data.view(torch.uint8).reshape(-1, record.bytes)

    def by_group(term: Term) -> Tensor:
        x = blocks[:, term.offset : term.offset + 2].clone(memory_format=torch.contiguous_format)
        x = x.view(torch.float16).to(wide)
        return (x if term.factors is None else x * _numbers(blocks, term.factors, wide))[..., None]

    values = _numbers(blocks, record.codes, wide)
    if record.scale is not None:
        scale = by_group(record.scale)
        values = values.unflatten(1, (scale.shape[1], -1)) * scale
    if record.shift is not None:
        values = values + by_group(record.shift)
    if record.minimum is not None:
        values = values - by_group(record.minimum)
    if scales is not None:
        values = values.reshape(scales.shape[0], -1) * scales[:, None]
    return values.reshape(*data.shape[:-1], data.shape[-1] // record.bytes * record.values).to(dtype)


def _fields(blocks: Tensor, bits: Bits) -> Tensor:
    fields = blocks[:, bits.offset : bits.offset + bits.size]
    if bits.width < 8:
        runs, mask = fields.unflatten(1, (-1, bits.run)), (1 << bits.width) - 1
        fields = torch.stack([runs >> shift & mask for shift in range(0, 8, bits.width)], 2).flatten(1)
    if bits.pick:
        fields = torch.stack([fields[:, index] for index in bits.pick], 1)
    return fields << bits.place if bits.place else fields


def _numbers(blocks: Tensor, numbers: Numbers, dtype: torch.dtype) -> Tensor:
    total, *others = (_fields(blocks, bits) for bits in numbers.parts)
    for part in others:
        total = total | part
    if numbers.levels:
        return torch.tensor(numbers.levels, dtype=dtype, device=blocks.device)[total.int()]
    return (total.view(torch.int8) - numbers.zero if numbers.signed or numbers.zero else total).to(dtype)
