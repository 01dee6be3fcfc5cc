"""The steps of a plan. A native step's arguments are a struct of csrc/kernels.h."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import torch

from accelshim.base.errors import CompileError
from accelshim.compiler.targets.base import Arithmetic
from accelshim.compiler.targets.native.declarations import CONSTANTS, WEIGHT_FORMATS, Struct, pack
from accelshim.compiler.targets.native.ir.views import Axis, Buffer, Role, View

_DTYPES = {torch.float32: "AS_F32", torch.bfloat16: "AS_BF16", torch.float16: "AS_F16", torch.float64: "AS_F64"}
_DTYPES |= {torch.int64: "AS_I64", torch.int32: "AS_I32", torch.int16: "AS_I16", torch.int8: "AS_I8"}
_DTYPES |= {torch.uint8: "AS_U8", torch.bool: "AS_BOOL"}
DTYPE_CODES = {dtype: CONSTANTS[name] for dtype, name in _DTYPES.items()}
_COPIED_AS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # loops do nothing else with other types


class Address(NamedTuple):
    buffer: Buffer
    byte: int


def address(view: View) -> int | Address:
    if view.buffer.role is Role.COUNTER:
        return view.offset
    return Address(view.buffer, view.offset * view.buffer.dtype.itemsize)


def dtype_code(view: View) -> int:
    if view.buffer.role is Role.COUNTER:
        return CONSTANTS["AS_COUNTER"]
    dtype = view.buffer.dtype
    return DTYPE_CODES[dtype if dtype in DTYPE_CODES else _COPIED_AS[dtype.itemsize]]


def weight_format(view: View) -> int:
    if (name := str(view.buffer.dtype).removeprefix("torch.")) not in WEIGHT_FORMATS:
        raise CompileError(f"The native kernels read weights in {', '.join(WEIGHT_FORMATS)}, and not in {name}.")
    return CONSTANTS[WEIGHT_FORMATS[name]]


def tensor4(view: View, code: Callable[[View], int] = dtype_code) -> Struct:
    """A last dimension of size 1 counts as dense."""
    *outer, last = view.strides
    return pack("as_tensor4", data=address(view), dtype=code(view), strides=[*outer, last if view.dims[-1] else 1])


def operands(views: Iterable[View], axes: list[Axis]) -> list[Struct]:
    strides = zip(views, zip(*(axis.strides for axis in axes), strict=True), strict=True)
    return [pack("as_operand", data=address(view), dtype=dtype_code(view), strides=own) for view, own in strides]


@dataclasses.dataclass(eq=False)
class NativeStep:
    """A call of the C function `as_<kernel>`. `label` says what it does, for people and for profiles."""

    kernel: str
    args: Struct
    writes: list[Buffer]
    label: str
    flops: int = 0
    fusions: list[str] = dataclasses.field(default_factory=list)  # one name for each op folded into the kernel
    beside: bool = False  # whether it may run at the same time as the step before it

    @property
    def buffers(self) -> list[Buffer]:
        return [word.buffer for word in self.args.words if isinstance(word, Address)]


@dataclasses.dataclass(eq=False)
class TorchStep:
    """The program's op number `index`, run by torch. It is a `fallback` if we would rather have built it.

    With `in_integers` it is a part of that op: a product of int8 matrices, in int32.
    """

    index: int
    operands: list[View]
    results: list[Buffer]
    label: str
    fallback: bool = False
    mutates: list[Buffer] = dataclasses.field(default_factory=list)
    in_integers: bool = False

    @property
    def writes(self) -> list[Buffer]:
        return self.results + self.mutates

    @property
    def buffers(self) -> list[Buffer]:
        return [view.buffer for view in self.operands] + self.results


Step = NativeStep | TorchStep


class Copy(NamedTuple):
    """`step` makes it from the input `source`. Two with one `key` hold the same, if their sources do."""

    step: NativeStep
    source: Buffer
    key: str
    is_needed: bool


@dataclasses.dataclass(frozen=True)
class Plan:
    inputs: list[Buffer]
    outputs: list[Buffer]
    steps: list[Step]
    instructions: Collection[str] = ()  # those that it needs beyond its instruction set
    arithmetic: Arithmetic = dataclasses.field(default_factory=Arithmetic)
    notes: Sequence[tuple[int, str]] = ()  # for the report, each with the number of its op
    conditions: Sequence[str] = ()  # on the program's symbols: where this plan runs, and not another
    copies: Sequence[Copy] = ()

    def __str__(self) -> str:
        heading = [f"if {' and '.join(self.conditions)}:"] * bool(self.conditions)
        lines = (step.label + ", beside the step above" * getattr(step, "beside", False) for step in self.steps)
        return "".join(f"{line}\n" for line in (*heading, *lines))
