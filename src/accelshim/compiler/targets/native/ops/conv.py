"""Convolution, with the norm, activation, upsampling and padding that its kernel applies as it reads the input."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from accelshim.compiler import arithmetic
from accelshim.compiler.program import Op
from accelshim.compiler.targets.native.declarations import CONSTANTS, Struct, pack
from accelshim.compiler.targets.native.ir.expressions import Expression
from accelshim.compiler.targets.native.ir.schedule import (
    Deferred,
    Item,
    Schedule,
    allocate,
    defer,
)
from accelshim.compiler.targets.native.ir.steps import address, tensor4, weight_format
from accelshim.compiler.targets.native.ir.views import CHANNELS_LAST, View
from accelshim.compiler.targets.native.ops.assembly import Pad
from accelshim.compiler.targets.native.ops.epilogue import WithEpilogue
from accelshim.compiler.targets.native.ops.matmul import as_pairs, grouped_matrix, is_paired, prefers_pairs
from accelshim.compiler.targets.native.ops.packed import Unpack

_MANY_CHANNELS = 16


@dataclasses.dataclass(frozen=True)
class _Conv(WithEpilogue):
    args: dict[str, Any]

    def matrix(self, view: View) -> Struct | None:
        return grouped_matrix(view.permute(CHANNELS_LAST), view.shape[0])

    def call(self, epilogue: Struct) -> tuple[str, Struct]:
        return "conv", pack("as_conv_args", **self.args, epilogue=epilogue)


def conv(schedule: Schedule, operands: list[Item], op: Op, variant: int) -> Item:
    """A 1-d or 2-d convolution with one group."""
    (x, weight, *bias), (_, dtype, shape) = operands, op.results[0]
    stride, padding, dilation = op.attrs["stride"], op.attrs["padding"], op.attrs["dilation"]
    if len(shape) == 3:
        x, weight = (schedule.reshape(item, (*item.shape[:2], 1, item.shape[2])) for item in (x, weight))
        stride, padding, dilation, shape = (1, *stride), (0, *padding), (1, *dilation), (*shape[:2], 1, shape[2])
    kernel, packed = _weight(schedule, weight)
    filters, channels, *window = kernel.shape
    pointwise = window == [1, 1] and tuple(stride) == (1, 1) and not any(padding)
    if pointwise and prefers_pairs(dtype, math.prod(shape) // filters) and (packed or is_paired(kernel, 1)):
        x = as_pairs(schedule, x, 1, CHANNELS_LAST)
    image, low, args, notes = _input_stage(schedule, x)
    if 1 < stride[1] < window[1] and channels >= _MANY_CHANNELS and image.strides[1] != 1:
        image = schedule.dense(image, CHANNELS_LAST)  # the kernel would gather each pixel's channels several times
    args.update(x=tensor4(image), weight=tensor4(kernel, weight_format), variant=variant)
    if packed:
        stored = {"data": address(packed.data), "dtype": CONSTANTS["AS_PACKED"]}
        args.update(weight=pack("as_tensor4", **args["weight"].fields | stored), packing=packed.packing())
    args.update(batch=shape[0], channels=channels, height=image.shape[2], width=image.shape[3], filters=filters)
    args.update(kernel_h=window[0], kernel_w=window[1], out_h=shape[2], out_w=shape[3])
    args.update(stride_h=stride[0], stride_w=stride[1], dilation_h=dilation[0], dilation_w=dilation[1])
    args.update(pad_top=padding[0] + low[0], pad_left=padding[1] + low[1])
    label = " ".join([f"conv {list(image.shape)} x {list(kernel.shape)}", *notes])
    fusions = tuple(f"conv_input_{note}" for note in notes) + ("packed_weight",) * bool(packed)
    producer: WithEpilogue | None = _Conv(args, label=label, flops=arithmetic.of_op(op), fusions=fusions)
    if bias and producer:
        offsets = schedule.plain(schedule.reshape(bias[0], (1, filters, 1, 1)))
        producer = producer.then("add", operand=offsets.broadcast(shape))
    assert producer is not None
    return schedule.reshape(defer(producer, torch.float32, shape, CHANNELS_LAST), op.results[0].shape)


def _weight(schedule: Schedule, weight: Item) -> tuple[View, Unpack | None]:
    """Where its values lie; and if they are quantized, and the kernel can read them so, what they lie in."""
    if isinstance(weight, Deferred) and isinstance(packed := weight.producer, Unpack) and packed.unpacking.has_bytes:
        layouts = (allocate(torch.float32, weight.shape, order).dims for order in (None, CHANNELS_LAST))
        if weight.view.dims in layouts:
            return weight.view, packed
    return schedule.plain(weight), None


def _input_stage(schedule: Schedule, x: Item) -> tuple[View, tuple[int, ...], dict[str, Any], list[str]]:
    """Strip from `x` the ops that the kernel can apply. Gives the image, its padding, their arguments and names."""
    low: tuple[int, ...] = (0, 0)
    silu, upsample, notes = False, 1, []
    args: dict[str, Any] = {}
    if "native_conv_input" not in schedule.disabled:
        pad = x.producer if isinstance(x, Deferred) and x.view == x.home else None
        if isinstance(pad, Pad) and pad.zeros_around_image:
            x, low = pad.x, pad.low[2:]
            notes.append("pad")
        inner = x
        if silu := isinstance(inner, Expression) and inner.op == "silu":
            inner = inner.operands[0]
        if isinstance(inner, Expression) and inner.op == "affine" and all(map(_per_channel, inner.operands[1:])):
            args["scale"], args["shift"] = (address(view) for view in inner.operands[1:] if isinstance(view, View))
            inner = inner.operands[0]
            notes.append("group_norm")
        x = inner
        notes += ["silu"] * silu
        if isinstance(x, View) and (upsample := _upsampling(x)) > 1:
            x = x._replace(dims=(*x.dims[:2], x.dims[2][:-1], x.dims[3][:-1]))
            notes.append("upsample")
    args.update(silu=silu, upsample=upsample)
    return schedule.suited(x, lambda view: view.plain, CHANNELS_LAST), low, args, notes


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
