"""The steps of a plan. A native step's words are the fields of its struct in csrc/kernels.h or csrc/loop.h."""

from __future__ import annotations

import dataclasses
import struct
from typing import NamedTuple

import torch

from accelshim.compiler.targets.native.ir.views import Buffer, Role, View

# `as_dtype`, and `as_loop_dtype` after it.
DTYPE_CODES = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.bool: 3,
    torch.float64: 4,
    torch.int64: 5,
    torch.int32: 6,
    torch.int16: 7,
    torch.int8: 8,
    torch.uint8: 9,
}
_COUNTER_CODE = 10
_COPIED_AS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # loops do nothing else with other types


class Address(NamedTuple):
    buffer: Buffer
    byte: int


class Body(NamedTuple):
    """The address of a generated C function, which is known by its source."""

    source: str


Word = int | Address | Body


def address(view: View) -> Word:
    if view.buffer.role is Role.COUNTER:
        return view.offset
    return Address(view.buffer, view.offset * view.buffer.dtype.itemsize)


def dtype_code(view: View) -> int:
    if view.buffer.role is Role.COUNTER:
        return _COUNTER_CODE
    dtype = view.buffer.dtype
    return DTYPE_CODES[dtype if dtype in DTYPE_CODES else _COPIED_AS[dtype.itemsize]]


def double(number: float) -> int:
    return struct.unpack("q", struct.pack("d", number))[0]


def tensor4(view: View) -> list[Word]:
    """An `as_tensor4`. A last dimension of size 1 counts as dense."""
    *outer, last = view.strides
    return [address(view), dtype_code(view), *outer, last if view.dims[-1] else 1]


@dataclasses.dataclass(eq=False)
class NativeStep:
    """A call of the C function `as_<kernel>`. `label` says what it does, for people and for profiles."""

    kernel: str
    words: list[Word]
    writes: list[Buffer]
    label: str
    flops: int = 0
    fusions: list[str] = dataclasses.field(default_factory=list)  # one name for each op folded into the kernel

    @property
    def buffers(self) -> list[Buffer]:
        return [word.buffer for word in self.words if isinstance(word, Address)]


@dataclasses.dataclass(eq=False)
class TorchStep:
    """The program's op number `index`, run by torch. It is a `fallback` if we would rather have built it."""

    index: int
    operands: list[View]
    results: list[Buffer]
    label: str
    fallback: bool = False
    mutates: list[Buffer] = dataclasses.field(default_factory=list)

    @property
    def writes(self) -> list[Buffer]:
        return self.results + self.mutates

    @property
    def buffers(self) -> list[Buffer]:
        return [view.buffer for view in self.operands] + self.results


Step = NativeStep | TorchStep


@dataclasses.dataclass(frozen=True)
class Plan:
    inputs: list[Buffer]
    outputs: list[Buffer]
    steps: list[Step]

    def __str__(self) -> str:
        return "".join(f"{step.label}\n" for step in self.steps)
