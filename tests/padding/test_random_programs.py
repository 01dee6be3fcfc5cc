"""Seeded random programs, padded with poison, against the same program at its true sizes.

As in a joined program, a size has several names: `k` is `n`, and `t` is `m + n`.
"""

import math
import random

import pytest
import torch

from accelshim.compiler.program import Input, Op, Output, Program, Sym, Value
from accelshim.compiler.program.expression import evaluate
from accelshim.compiler.program.sizes import dense_strides
from accelshim.compiler.program.verify import verify
from accelshim.compiler.targets.torch_plan import Plan
from tests.padding.harness import CPU, Poisoned

N, M = Sym("n"), Sym("m")
SYMBOLS = ("n", "m", "k", "t")


class Expr(Sym):
    """Enough arithmetic for `dense_strides`."""

    def __mul__(self, other):
        return Expr(f"({self}) * ({other})")

    __rmul__ = __mul__


def size(expr):
    """An int, if it names no symbol."""
    return Sym(expr) if any(name in expr for name in "nmkt") else evaluate(expr, {})


def strides(shape):
    return tuple(size(str(x)) for x in dense_strides([Expr(str(x)) for x in shape]))


def put(shape, dim, new):
    return (*shape[:dim], new, *shape[dim + 1 :])


class Writer:
    """Each step takes a float tensor of three dimensions, none of them empty, and gives another."""

    def __init__(self, seed):
        self.random, self.ops, self.count = random.Random(seed), [], 0

    def value(self, shape, dtype=torch.float64):
        self.count += 1
        return Value(self.count, dtype, tuple(shape))

    def op(self, kind, operands, shape, dtype=torch.float64, **attrs):
        self.ops.append(Op(kind, tuple(operands), attrs, (self.value(shape, dtype),)))
        return self.ops[-1].results[0]

    def number(self, value, dtype=torch.int64):
        return self.op("constant", [], (), dtype, value=value)

    def renamed(self, x, dim):
        names = {"n": "k", "k": "n", "(m) + (n)": "t"}
        return self.op("tanh", [x], put(x.shape, dim, size(names.get(str(x.shape[dim]), str(x.shape[dim])))))

    def scaled(self, x, dim):
        return self.op("div", [x, self.number(x.shape[dim], x.dtype)], x.shape)

    def permuted(self, x, dim):
        dims = tuple(self.random.sample(range(3), 3))
        return self.op("permute", [x], [x.shape[d] for d in dims], dims=dims)

    def reshaped(self, x, dim):
        a, b, c = x.shape
        shapes = [(size(f"({a}) * ({b})"), 1, c), (a, size(f"({b}) * ({c})"), 1), (b, a, c), (c, b, a)]
        return self.op("reshape", [x], self.random.choice(shapes))

    def sliced(self, x, dim):
        length, step = x.shape[dim], self.random.choice([1, 2])
        start = size(self.random.choice(["0", f"({length}) // 3", f"({length}) - 1"]))
        count = size(f"(({length}) - ({start}) + {step - 1}) // {step}")
        part = self.op("slice", [x], put(x.shape, dim, count), dim=dim, start=start, step=step)
        if self.random.random() < 0.5:
            return part
        return self.op(
            "update_slice", [x, self.op("cos", [part], part.shape)], x.shape, dim=dim, start=start, step=step
        )

    def joined(self, x, dim):
        parts = self.random.sample([x, self.op("sin", [x], x.shape), self.stretched(x, dim)], 2)
        total = size(" + ".join(f"({part.shape[dim]})" for part in parts))
        return self.op("cat", parts, put(x.shape, dim, total), dim=dim)

    def padded(self, x, dim):
        low, high = self.random.choice([0, 2, N]), self.random.choice([1, M])
        shape = put(x.shape, dim, size(f"{low} + ({x.shape[dim]}) + {high}"))
        return self.op("pad", [x], shape, low=put((0,) * 3, dim, low), high=put((0,) * 3, dim, high), value=0.5)

    def stretched(self, x, dim):
        how = self.random.choice(["sum", "max", "min"])
        x = self.op("reduce", [x], put(x.shape, dim, 1), how=how, dims=(dim,))
        return self.op("broadcast", [x], put(x.shape, dim, self.random.choice([3, N, M])))

    def along(self, x, dim):
        kind, attrs = self.random.choice(
            [
                ("softmax", {"dim": dim}),
                ("cumsum", {"dim": dim}),
                ("flip", {"dims": (dim,)}),
                ("rms_norm", {"eps": 0.1}),
            ]
        )
        return self.op(kind, [x], x.shape, **attrs)

    def indexed(self, x, dim):
        count = self.random.choice([2, N, M])
        at = self.op(
            "remainder", [self.op("iota", [], [count], torch.int64), self.number(x.shape[dim])], [count], torch.int64
        )
        at = self.op("sub", [at, self.number(self.random.choice([0, 1]))], [count], torch.int64)
        part = self.op("index", [x, at], put(x.shape, dim, count), axis=dim, wrap=True)
        if (accumulate := self.random.choice([None, False, True])) is None:
            return part
        part = self.op("cos", [part], part.shape)
        return self.op("index_put", [x, part, at], x.shape, axis=dim, wrap=True, accumulate=accumulate)

    def multiplied(self, x, dim):
        a, b, c = x.shape
        return self.op("matmul", [x, self.op("permute", [x], (a, c, b), dims=(0, 2, 1))], (a, b, b))

    def program(self):
        steps = [self.renamed, self.scaled, self.permuted, self.reshaped, self.sliced, self.joined, self.padded]
        steps += [self.stretched, self.along, self.indexed, self.multiplied]
        inputs = [self.value((2, M, 3)), self.value((2, N, 3))]
        appended = self.random.random() < 0.3
        x = self.op("cat", inputs, (2, Sym("(m) + (n)"), 3), dim=1) if appended else inputs[1]
        outputs = []
        for _ in range(6):
            dim = self.random.choice([d for d in (0, 1, 2) for _ in range(3 if isinstance(x.shape[d], Sym) else 1)])
            kept = len(self.ops)
            y = self.random.choice(steps)(x, dim)
            if (
                math.prod(evaluate(str(each), dict.fromkeys(SYMBOLS, 256 if appended else 64)) for each in y.shape)
                > 5e4
            ):
                del self.ops[kept:]
            else:
                outputs.append(Output(x := y, strides(y.shape)))
        declared = tuple(Input(each, strides(each.shape)) for each in inputs)
        return Program(declared, tuple(self.ops), tuple(outputs), (), SYMBOLS)


@pytest.mark.parametrize("first", range(0, 100, 25))
def test_random_programs(first):
    torch.manual_seed(first)
    for seed in range(first, first + 25):
        padded = Poisoned(program := Writer(seed).program())
        for n, m in [(5, 7), (13, 2), (16, 16), (1, 3), (17, 4)]:
            sizes, inputs = (n, m, n, m + n), [torch.randn(2, length, 3).double() for length in (m, n)]
            verify(true := program.specialize(sizes))
            expected = Plan(true, CPU).run(inputs)
            torch.testing.assert_close(padded(sizes, inputs), expected, msg=f"seed {seed}, {sizes}:\n{program}")
