"""Matrix products and convolutions, with the elementwise work that their kernels can take on."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch

from accelshim.compiler.program import Op, Value
from accelshim.compiler.targets.native.cpu import extensions
from accelshim.compiler.targets.native.ir.expressions import FLOATS, Expression, filled
from accelshim.compiler.targets.native.ir.schedule import (
    Deferred,
    Item,
    Producer,
    Schedule,
    allocate,
    defer,
    memory_order,
)
from accelshim.compiler.targets.native.ir.steps import NativeStep, Word, address, double, dtype_code, tensor4
from accelshim.compiler.targets.native.ir.views import View
from accelshim.compiler.targets.native.ops.assembly import Pad

CHANNELS_LAST = (0, 2, 3, 1)

# These follow kernels.h.
_POSTS = ("add", "mul", "scale", "relu", "silu", "gelu", "gelu_tanh")
_MAX_POSTS = 6
_POST_WORDS = 8

_MANY_CHANNELS = 16
_THIN_ROWS = 12  # up to here a product is bound by reading its weight, whatever the arithmetic


def _matrix(view: View | None) -> list[Word] | None:
    """The `as_matrix` whose columns are the last dimension and whose rows are all the others, if there is one."""
    if view is None or view.buffer.dtype not in FLOATS:
        return None
    shape = view.shape
    flat = view.reshape((math.prod(shape[:-1]), shape[-1]))
    if flat is None:
        return None
    rows, columns = flat.dims
    if len(rows) > 2 or len(columns) > 1 or any(stride < 0 for _, stride in rows + columns):
        return None
    column_stride = columns[0][1] if columns else 1
    group_rows, row_stride = rows[-1] if rows else (1, shape[-1] * column_stride)
    group_stride = rows[0][1] if len(rows) == 2 else group_rows * row_stride
    return [address(flat), dtype_code(flat), group_rows, group_stride, row_stride, column_stride]


def _grouped(view: View, groups: int) -> list[Word] | None:
    """As `_matrix`, with the rows in exactly this many groups."""
    rows, columns = math.prod(view.shape[:-1]) // groups, view.shape[-1]
    split = view.reshape((groups, rows, columns))
    if split is None or not split.plain or split.buffer.dtype not in FLOATS:
        return None
    group_stride, row_stride, column_stride = split.strides
    column_stride = column_stride if columns > 1 else 1
    row_stride = row_stride if rows > 1 else columns * column_stride
    group_stride = group_stride if groups > 1 else rows * row_stride
    return [address(split), dtype_code(split), rows, group_stride, row_stride, column_stride]


@dataclasses.dataclass(frozen=True)
class Product(Producer):
    """`posts` are the `as_post`s of its epilogue so far, each with its name."""

    posts: tuple[tuple[str, list[Word]], ...] = dataclasses.field(default=(), kw_only=True)
    fusions: tuple[str, ...] = dataclasses.field(default=(), kw_only=True)

    @abc.abstractmethod
    def matrix(self, view: View) -> list[Word] | None:
        """A view of the result's shape as the epilogue addresses it."""

    @abc.abstractmethod
    def step(self, epilogue: list[Word]) -> tuple[str, list[Word], str, int]:
        """The kernel, its words, its sizes in prose and its floating-point operations."""

    def then(self, name: str, scalar: float = 0.0, operand: View | None = None) -> Product | None:
        matrix = [0] * 6 if operand is None else self.matrix(operand)
        if matrix is None or len(self.posts) == _MAX_POSTS:
            return None
        fusion = {"add": "residual" if matrix[4] else "bias", "mul": "gate", "scale": "scale"}
        post = (name, [_POSTS.index(name), double(scalar), *matrix])
        fusions = (*self.fusions, f"epilogue_{fusion.get(name, 'activation')}")
        return dataclasses.replace(self, posts=(*self.posts, post), fusions=fusions)

    def write(self, schedule: Schedule, out: View) -> bool:
        if (matrix := self.matrix(out)) is None:
            return False
        epilogue = [*matrix, len(self.posts), *(word for _, words in self.posts for word in words)]
        kernel, words, sizes, flops = self.step(epilogue + [0] * _POST_WORDS * (_MAX_POSTS - len(self.posts)))
        label = " ".join([kernel, sizes, *(f"+{name}" for name, _ in self.posts)])
        schedule.steps.append(NativeStep(kernel, words, [out.buffer], label, flops, list(self.fusions)))
        return True


@dataclasses.dataclass(frozen=True)
class _Matmul(Product):
    a: list[Word]
    b: View  # [groups, k, n]
    m: int
    variant: int

    def matrix(self, view: View) -> list[Word] | None:
        return _matrix(view)

    def step(self, epilogue: list[Word]) -> tuple[str, list[Word], str, int]:
        (_, k, n), (group_stride, k_stride, n_stride) = self.b.shape, self.b.strides
        k_stride, n_stride = k_stride if k > 1 else 1, n_stride if n > 1 else k * k_stride
        product = [address(self.b), n, dtype_code(self.b), k_stride, n_stride, group_stride, *epilogue]
        return "matmul", [self.m, k, self.variant, *self.a, 1, *product], f"[{self.m}, {k}] x {n}", 2 * self.m * k * n


@dataclasses.dataclass(frozen=True)
class _Conv(Product):
    head: list[Word]
    sizes: str
    flops: int

    def matrix(self, view: View) -> list[Word] | None:
        return _grouped(view.permute(CHANNELS_LAST), view.shape[0])

    def step(self, epilogue: list[Word]) -> tuple[str, list[Word], str, int]:
        return "conv", [*self.head, *epilogue], self.sizes, self.flops


def prefers_pairs(dtype: torch.dtype, rows: int) -> bool:
    """Whether a kernel does such a product twice as fast when both operands lie in memory as bfloat16."""
    return dtype is torch.bfloat16 and rows > _THIN_ROWS and "avx512bf16" in extensions()


def _is_paired(view: View, depth: int) -> bool:
    return view.buffer.dtype is torch.bfloat16 and view.strides[depth] == 1


def as_pairs(schedule: Schedule, x: Item, depth: int, order: tuple[int, ...] | None = None) -> View:
    """`x` as bfloat16, dense along `depth`. This rounds it as eager does."""
    return x if isinstance(x, View) and _is_paired(x, depth) else schedule.dense(x, order, torch.bfloat16)


def matmul(schedule: Schedule, a: Item, b: Item, result: Value, variant: int) -> Item:
    (k, n), shape = b.shape[-2:], result.shape
    if k == 0:
        return filled(0, torch.float32, shape)
    groups = math.prod(b.shape[:-2])
    pairs = prefers_pairs(result.dtype, math.prod(shape[:-1]))
    if pairs and isinstance(b, Expression):  # such as a weight under autocast
        b = schedule.dense(b, memory_order(b), torch.bfloat16)
    right = schedule.plain(schedule.reshape(b, (groups, k, n)))
    if pairs and _is_paired(right, 1):
        a = as_pairs(schedule, a, -1)
    describe = (lambda view: _grouped(view, groups)) if groups > 1 else _matrix
    left = describe(schedule.suited(a, describe))
    assert left is not None
    return defer(_Matmul(left, right, math.prod(shape[:-1]), variant), torch.float32, shape)


def is_plain_conv(op: Op) -> bool:
    return op.attrs["groups"] == 1 and not op.attrs["transposed"] and len(op.results[0].shape) <= 4


def conv(schedule: Schedule, operands: list[Item], attrs: Mapping[str, Any], result: Value, variant: int) -> Item:
    """A 1-d or 2-d convolution with one group."""
    (x, weight, *bias), shape = operands, result.shape
    stride, padding, dilation = attrs["stride"], attrs["padding"], attrs["dilation"]
    if len(shape) == 3:
        x, weight = (schedule.reshape(item, (*item.shape[:2], 1, item.shape[2])) for item in (x, weight))
        taller = {"stride": (1, *stride), "padding": (0, *padding), "dilation": (1, *dilation)}
        flat = conv(schedule, [x, weight, *bias], taller, result._replace(shape=(*shape[:2], 1, shape[2])), variant)
        return schedule.reshape(flat, shape)
    kernel = schedule.plain(weight)
    filters, channels, *window = kernel.shape
    pointwise = window == [1, 1] and tuple(stride) == (1, 1) and not any(padding)
    if pointwise and prefers_pairs(result.dtype, math.prod(shape) // filters) and _is_paired(kernel, 1):
        x = as_pairs(schedule, x, 1, CHANNELS_LAST)
    image, low, stage, notes = _input_stage(schedule, x)
    if 1 < stride[1] < window[1] and channels >= _MANY_CHANNELS and image.strides[1] != 1:
        image = schedule.dense(image, CHANNELS_LAST)  # the kernel would gather each pixel's channels several times
    head = [*image.shape, filters, *window, *shape[2:], *stride, padding[0] + low[0], padding[1] + low[1], *dilation]
    sizes = " ".join([f"{list(image.shape)} x {list(kernel.shape)}", *notes])
    flops = 2 * math.prod(shape) * channels * math.prod(window)
    fusions = tuple(f"conv_input_{note}" for note in notes)
    product: Product | None = _Conv(
        [*head, variant, *stage, *tensor4(image), *tensor4(kernel)],
        sizes,
        flops,
        fusions=fusions,
    )
    if bias and product:
        offsets = schedule.plain(schedule.reshape(bias[0], (1, filters, 1, 1)))
        product = product.then("add", operand=offsets.broadcast(shape))
    assert product is not None
    return defer(product, torch.float32, shape, CHANNELS_LAST)


def _input_stage(schedule: Schedule, x: Item) -> tuple[View, tuple[int, ...], list[Word], list[str]]:
    """Peel from `x` what `as_conv` does as it reads: the image, its padding, the stage's words and their names."""
    low: tuple[int, ...] = (0, 0)
    silu, upsample, notes = False, 1, []
    affine: list[Word] = [0, 0]
    if "native_conv_input" not in schedule.disabled:
        if (
            isinstance(x, Deferred)
            and isinstance(pad := x.producer, Pad)
            and x.view == x.home
            and pad.zeros_around_image
        ):
            x, low = pad.x, pad.low[2:]
            notes.append("pad")
        inner = x
        if silu := isinstance(inner, Expression) and inner.op == "silu":
            inner = inner.operands[0]
        if isinstance(inner, Expression) and inner.op == "affine" and all(map(_per_channel, inner.operands[1:])):
            affine = [address(view) for view in inner.operands[1:] if isinstance(view, View)]
            inner = inner.operands[0]
            notes.append("group_norm")
        x = inner
        notes += ["silu"] * silu
        if isinstance(x, View) and (upsample := _upsampling(x)) > 1:
            x = x._replace(dims=(*x.dims[:2], x.dims[2][:-1], x.dims[3][:-1]))
            notes.append("upsample")
    return schedule.suited(x, lambda view: view.plain, CHANNELS_LAST), low, [*affine, int(silu), upsample], notes


def _per_channel(term: Expression | View) -> bool:
    """Whether this is dense [batch, channels], stretched over the image."""
    if not isinstance(term, View):
        return False
    batch, channels, *_ = term.shape
    return term.dims == allocate(torch.float32, (batch, channels, 1, 1)).broadcast(term.shape).dims


def _upsampling(view: View) -> int:
    """How many times each pixel is repeated both down and across."""
    down, across = (factors[-1][0] if factors and factors[-1][1] == 0 else 1 for factors in view.dims[2:])
    return down if down == across else 1


def absorb(schedule: Schedule, op: str, operands: list[Item]) -> Item | None:
    """Put a float op into the epilogue of one of its operands. May compute the other one, in `operands`."""
    if "native_epilogues" in schedule.disabled or op not in (*_POSTS, "div"):
        return None
    for index in reversed(range(1 if op == "div" else len(operands))):
        item = operands[index]
        if not isinstance(item, Deferred) or not isinstance(item.producer, Product):
            continue
        if len(operands) == 1:
            longer = item.producer.then(op)
        elif (other := operands[1 - index]) is item:
            return None
        elif op != "add" and isinstance(other, View) and (number := other.constant) is not None:
            exact = op == "mul" or 2.0**-100 < abs(number) < 2.0**100
            longer = item.producer.then("scale", number if op == "mul" else 1 / number) if exact else None
        elif op == "div":
            return None
        else:
            operands[1 - index] = other = schedule.realize(other)
            aligned = item.align(other)
            longer = aligned and item.producer.then(op, operand=aligned)
        if longer is not None:
            return item._replace(producer=longer)
    return None
