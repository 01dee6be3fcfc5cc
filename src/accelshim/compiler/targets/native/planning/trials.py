"""The small programs that stand for heavy ops in the autotuner: one op each, cut down until it is quick to time."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

import torch

from accelshim.compiler import arithmetic
from accelshim.compiler.program import Op, Program, Value
from accelshim.compiler.program.builder import Builder
from accelshim.compiler.program.expression import evaluate
from accelshim.compiler.program.formats import FORMATS
from accelshim.compiler.program.ops import VIEWS
from accelshim.compiler.program.polynomial import is_symbolic
from accelshim.compiler.program.sizes import dense_strides
from accelshim.compiler.targets.native.ops.support import has_kernel

_MOST_WEIGHT_BYTES = 16 << 20
_LEAST_MULTIPLY_ADDS = 1 << 27  # about a millisecond; below it, noise is larger than any difference
_MOST_MULTIPLY_ADDS = 1 << 31
_LEAST_ROWS = 16  # with fewer, reading the other operand is the whole cost
LIBRARY_ROWS = 128  # a symbolic op with fewer stays ours, whoever won its race
_TRIAL_ROWS = 512
_INTEGER_RATIO = 16  # between the sides of a weight; precision.py keeps a narrower one in floats


def trials(program: Program, in_integers: Collection[int] = ()) -> Iterator[tuple[int, Op, Program]]:
    """The number of each op that is worth timing, it with numbers for sizes, and a program that ends in its like.

    That program's first input stands for the op's activations, and its second for the weight.
    """
    permuted = {op.results[0].id for op in program.ops if op.kind == "permute"}
    packed = _packed(program)
    for index, op in enumerate(program.ops):
        if op.kind not in ("matmul", "conv", "attention") or not has_kernel(op):
            continue
        sources = [packed.get(value) for value in op.operands[:2]]
        if sources[1] is not None and (op.kind != "matmul" or len(op.operands[1].shape) > 2):
            continue
        if any(is_symbolic(*item) for item in op.attrs.values() if isinstance(item, tuple)):
            continue
        if any(is_symbolic(*value.shape) for value in (*op.operands, *op.results)):
            if (fixed := _at_fixed_sizes(op, program.symbols)) is None:
                continue
            op = fixed
        is_grouped = op.attrs.get("groups", 1) > 1  # its multiply-adds are the slower by far
        if arithmetic.of_op(op) < 2 * _LEAST_MULTIPLY_ADDS / (16 if is_grouped else 1):
            continue
        b = Builder()
        if op.kind == "matmul":
            result = _matmul(b, op, sources, op.operands[1].id in permuted, index in in_integers)
        else:
            result = _conv(b, op) if op.kind == "conv" else _attention(b, op)
        if result is not None:
            yield index, op, b.finish([result])


def rows_of(op: Op) -> int:
    """A matmul's rows, a convolution's pixels or attention's queries."""
    shape = op.results[0].shape
    return shape[2] if op.kind == "attention" else math.prod(shape) // shape[1 if op.kind == "conv" else -1]


def _at_fixed_sizes(op: Op, symbols: tuple[str, ...]) -> Op | None:
    """The op with one power of two for all symbols: the least that gives it many rows. No call's sizes decide that."""
    for power in range(1, _TRIAL_ROWS.bit_length()):
        scope = dict.fromkeys(symbols, 1 << power)
        operands, results = (tuple(_evaluated(value, scope) for value in part) for part in (op.operands, op.results))
        fixed = Op(op.kind, operands, op.attrs, results)
        sizes = [size for value in (*fixed.operands, *fixed.results) for size in value.shape]
        if min(sizes) > 0 and rows_of(fixed) >= _TRIAL_ROWS:
            return fixed
    return None


def _evaluated(value: Value, scope: dict[str, int]) -> Value:
    return value._replace(shape=tuple(evaluate(repr(size), scope) for size in value.shape))


def _packed(program: Program) -> dict[Value, Op]:
    """The quantized values, each with the op that unpacks it."""
    found: dict[Value, Op] = {}
    for op in program.ops:
        widens = op.kind == "cast" and op.operands[0].dtype.itemsize == 1 and op.operands[0].dtype is not torch.bool
        if widens or op.kind == "unpack":
            found[op.results[0]] = op
        elif op.kind in VIEWS and op.operands[0] in found:
            found[op.results[0]] = found[op.operands[0]]
    return found


def _input(b: Builder, dtype: torch.dtype, *shape: int) -> Value:
    return b.input(dtype, shape, dense_strides(shape))


def _stored(b: Builder, source: Op | None, dtype: torch.dtype, *shape: int) -> Value | None:
    """An operand that is stored as the one which `source` unpacks, so that both sides of a race pay for reading it."""
    if source is None:
        return _input(b, dtype, *shape)
    if source.kind == "cast":
        return b.cast(_input(b, source.operands[0].dtype, *shape), dtype)
    record, (data, *scales) = FORMATS[source.attrs["format"]], source.operands
    span = math.prod(source.results[0].shape) // scales[0].shape[0] if scales else record.values
    if not has_kernel(source) or shape[-1] % record.values or math.prod(shape) % span:
        return None
    operands = [_input(b, data.dtype, *shape[:-1], shape[-1] // record.values * record.bytes)]
    operands += [_input(b, torch.float32, math.prod(shape) // span) for _ in scales]
    return b.emit("unpack", operands, dtype, shape, **source.attrs)


def _rounded(size: int) -> int:
    """Upwards, to three significant bits, so that nearby lengths share a trial."""
    unit = 1 << max(0, size.bit_length() - 3)
    return -(-size // unit) * unit


def _halved(size: int, most: float, least: int = 1) -> int:
    while size > most and size // 2 >= least:
        size = -(-size // 2)
    return size


def _matmul(b: Builder, op: Op, sources: list[Op | None], transposed: bool, in_integers: bool) -> Value | None:
    left, right = op.operands
    *groups, k, n = right.shape
    m = math.prod(left.shape[len(groups) : -1])
    if m < _LEAST_ROWS:
        return None
    fewest = math.ceil(k / _INTEGER_RATIO) if in_integers else 1
    n = _halved(n, _MOST_WEIGHT_BYTES / (k * left.dtype.itemsize), least=fewest)
    m = _rounded(_halved(m, _MOST_MULTIPLY_ADDS / (k * n), least=512))
    n = _halved(n, _MOST_MULTIPLY_ADDS / (m * k), least=max(256, fewest))
    batch = [_halved(math.prod(groups), _MOST_MULTIPLY_ADDS / (m * k * n))] if groups else []
    x = _stored(b, sources[0] if sources[0] and sources[0].kind == "cast" else None, left.dtype, *batch, m, k)
    weight = _stored(b, sources[1], left.dtype, *batch, *((n, k) if transposed else (k, n)))
    if x is None or weight is None:
        return None
    return b.matmul(x, b.transpose(weight) if transposed else weight)


def _conv(b: Builder, op: Op) -> Value | None:
    (x, weight, *_), (batch, filters, rows, *columns) = op.operands, op.results[0].shape
    depth, across = math.prod(weight.shape[1:]), math.prod(columns)
    if op.attrs["transposed"] or op.attrs["groups"] > 1:  # its weight cannot be cut as simply, so only the batch is
        batch = _halved(batch, 2 * _MOST_MULTIPLY_ADDS * batch / arithmetic.of_op(op))
        operands = [_input(b, x.dtype, batch, *x.shape[1:]), _input(b, x.dtype, *weight.shape)]
        return b.emit("conv", operands, x.dtype, (batch, filters, rows, *columns), **op.attrs)
    filters = _halved(filters, _MOST_WEIGHT_BYTES / (depth * x.dtype.itemsize))
    pixels = max(1024, _MOST_MULTIPLY_ADDS / (filters * depth))
    batch = _halved(batch, pixels / (rows * across))
    kept = _halved(rows, pixels / (batch * across), least=8 if len(columns) < 2 else 1)
    height = max(1, x.shape[2] - (rows - kept) * op.attrs["stride"][0])
    if height == 1 and kept < rows:  # the rows that were cut were padding
        return None
    sizes = list(x.shape[3:])
    if len(columns) == 2:  # a single frame may be too large too
        cut = columns[0] - _halved(columns[0], pixels / (batch * kept * columns[1]), least=8)
        columns[0], sizes[0] = columns[0] - cut, max(1, sizes[0] - cut * op.attrs["stride"][1])
        if sizes[0] == 1 and cut:
            return None
    image = _input(b, x.dtype, batch, x.shape[1], height, *sizes)
    kernel = _input(b, x.dtype, filters, *weight.shape[1:])
    return b.emit("conv", [image, kernel], x.dtype, (batch, filters, kept, *columns), **op.attrs)


def _attention(b: Builder, op: Op) -> Value | None:
    """Where there is a causal or boolean mask, our kernel skips hidden keys, which no trial would show."""
    query, _, value, *mask = op.operands
    (batch, heads, queries, depth), (*_, keys, value_depth) = query.shape, value.shape
    skips = op.attrs["causal"] or any(item.dtype is torch.bool for item in mask)
    if skips or queries < _LEAST_ROWS:
        return None
    queries, keys = _rounded(_halved(queries, 1024)), _rounded(_halved(keys, 4096))
    heads = _halved(batch * heads, _MOST_MULTIPLY_ADDS / (2 * queries * keys * (depth + value_depth)))
    shapes = (queries, depth), (keys, depth), (keys, value_depth)
    q, k, v = (_input(b, query.dtype, 1, heads, *shape) for shape in shapes)
    return b.attention(q, k, v, None, 1.0, False)
