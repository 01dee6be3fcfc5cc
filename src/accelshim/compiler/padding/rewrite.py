"""The pass: from a program with symbolic sizes to the one with fixed sizes for a bucket."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from accelshim.compiler.padding import compute_rules, layout_rules
from accelshim.compiler.padding.buckets import Bucket, appends
from accelshim.compiler.padding.padder import Padder, not_proven, resized
from accelshim.compiler.program import Op, Output, Program, Value
from accelshim.compiler.program.ops import ELEMENTWISE
from accelshim.compiler.program.sizes import dense_strides
from accelshim.compiler.program.verify import verify
from accelshim.devices.record import Device

RULES: dict[str, Callable[[Padder, Op, tuple[int, ...]], Value]] = {
    **dict.fromkeys(ELEMENTWISE, compute_rules.elementwise),
    **dict.fromkeys(("softmax", "cumsum"), compute_rules.along_dim),
    **dict.fromkeys(("layer_norm", "rms_norm"), compute_rules.norm),
    "constant": compute_rules.constant,
    "iota": compute_rules.iota,
    "reduce": compute_rules.reduce,
    "argsort": compute_rules.argsort,
    "rope": compute_rules.rope,
    "matmul": compute_rules.matmul,
    "grouped_matmul": compute_rules.grouped_matmul,
    "unpack": compute_rules.unpack,
    "conv": compute_rules.conv,
    "attention": compute_rules.attention,
    "permute": layout_rules.permute,
    "broadcast": layout_rules.broadcast,
    "reshape": layout_rules.reshape,
    "slice": layout_rules.slice_,
    "flip": layout_rules.flip,
    "cat": layout_rules.cat,
    "update_slice": layout_rules.update_slice,
    "pad": layout_rules.pad,
    "index": layout_rules.index,
    "index_put": layout_rules.index_put,
}


@dataclasses.dataclass(frozen=True)
class Padded:
    """A bucket's program. It serves each call that has the bucket's capacities, and for which `facts` hold.

    Its inputs are the symbolic program's, then for each dtype in `numbers` a 1-d tensor with the values of those
    expressions. `reshaped` lists the inputs that the caller must pad, lay out in row-major order and put on the device.
    """

    program: Program
    numbers: dict[torch.dtype, list[str]]
    facts: dict[str, Any]
    reshaped: list[int]


def pad_program(program: Program, bucket: Bucket, device: Device) -> Padded:
    """Raises NotProvenError."""
    counted = _rewrite(program, bucket, device, {})  # how long the inputs with the numbers are, is known only after
    padded = _rewrite(program, bucket, device, {dtype: len(exprs) for dtype, exprs in counted.numbers.items()})
    verify(padded.program)
    return padded


def _rewrite(program: Program, bucket: Bucket, device: Device, counts: dict[torch.dtype, int]) -> Padded:
    b, reshaped = Padder(bucket, device), []
    written = {target.id for target, _ in program.updates}
    for position, (value, strides, host) in enumerate(program.inputs):
        shape = bucket.shape(value.shape)
        if value.shape and value.id not in written and (host or bucket.varies((*value.shape, *strides))):
            reshaped.append(position)
            b.values[value.id] = b.input(value.dtype, shape)
        else:
            b.values[value.id] = b.input(value.dtype, shape, bucket.fixed(strides), host)
    b.declare_numbers(counts)
    for op in program.ops:
        b.origin = op.origin
        b.values.update(zip((result.id for result in op.results), _results(b, op), strict=True))
    windows = _windows(b, program)
    outputs = []
    for value, strides in program.outputs:
        x = b.padded(value, windows.get(value.id))
        moves = value.id in windows or bucket.varies((*value.shape, *strides))
        outputs.append(Output(x, dense_strides(x.shape) if moves else bucket.fixed(strides)))
    updates = [(b.padded(target), b.padded(value, bucket.shape(target.shape))) for target, value in program.updates]
    return Padded(b.finish(outputs, updates), b.numbers, bucket.facts, reshaped)


def _results(b: Padder, op: Op) -> Sequence[Value]:
    bucket = b.bucket
    shapes = [bucket.shape(result.shape) for result in op.results]
    if op.kind != "call" and 0 in shapes[0]:
        return [b.full(shapes[0], 0, op.results[0].dtype)]
    padded = any(bucket.is_padded(size) for value in (*op.operands, *op.results) for size in value.shape)
    if padded or bucket.varies(tuple(op.attrs.values())) or op.kind in ELEMENTWISE:
        if op.kind not in RULES:
            raise not_proven(op, "there is no rule for it at a padded size")
        return [b.fit(RULES[op.kind](b, op, shapes[0]), shapes[0])]
    operands = [b.padded(x) for x in op.operands]
    if op.kind != "call":
        return [compute_rules.same_op(b, op, operands, shapes[0])]
    attrs = {name: bucket.fixed(item) for name, item in op.attrs.items()}
    return b.append(op.kind, operands, attrs, zip((result.dtype for result in op.results), shapes, strict=True))


def _windows(b: Padder, program: Program) -> dict[int, tuple[int, ...]]:
    """Shapes for slices of a lengthened input: a full sliding window has a fixed size, but comes back as a symbol."""
    cats = {op.results[0].id: op for op in appends(program)}
    shapes = {}
    for op in program.ops:
        if op.kind == "slice" and (cat := cats.get(op.operands[0].id)) and cat.attrs["dim"] == (dim := op.attrs["dim"]):
            shape, room = b.padded(op.results[0]).shape, b.padded(cat.operands[0]).shape[dim]
            shapes[op.results[0].id] = resized(shape, dim, max(room, shape[dim]))
    return shapes
