"""Random programs, rich in views, so that fusion and layout meet combinations that nobody thought of."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from accelshim.compiler.program import Output
from accelshim.compiler.program.polynomial import content, is_symbolic, quotient
from accelshim.compiler.program.sizes import dense_strides
from tests.native.harness import A, B, check, check_sizes, sample, trace_symbolic

SIZES = st.sampled_from([1, 2, 3, 4, 6, 9, 16])
SYMBOLIC_SIZES = st.sampled_from([1, 2, 6, A, A, B, 2 * A, A + B])


def factored(random, count):
    """A random shape with this many elements."""
    shape = []
    for _ in range(random.randint(0, 3)):
        shape.append(random.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= shape[-1]
    return (*shape, count)


def shuffled(random, rank):
    return random.sample(range(rank), rank)


def alike(random, b, x, inputs):
    """A new input that broadcasts to `x`, seen through a permutation."""
    order = shuffled(random, len(x.shape))
    shape = [size if random.random() < 0.7 else 1 for size in x.shape]
    count = math.prod(shape)
    flat = b.slice(inputs[1], 0, random.randint(0, 9), count)
    return b.permute(b.reshape(flat, [shape[order.index(dim)] for dim in range(len(shape))]), order)


def grow(random, b, x, values, inputs):
    dim = random.randrange(len(x.shape))
    size, small = x.shape[dim], math.prod(x.shape) < 1500
    start = random.randrange(size)
    step = random.randint(1, 2)
    part = b.slice(x, dim, start, random.randint(1, (size - start + step - 1) // step), step)
    twins = [value for value in values if value.shape == x.shape]
    ones = [int(d == dim) for d in range(len(x.shape))]
    choices = [
        lambda: b.reshape(x, factored(random, math.prod(x.shape))),
        lambda: b.reshape(x, factored(random, math.prod(x.shape))),
        lambda: b.permute(x, shuffled(random, len(x.shape))),
        lambda: b.permute(x, shuffled(random, len(x.shape))),
        lambda: part,
        lambda: b.flip(x, [dim]),
        lambda: b.unary(random.choice(["tanh", "relu", "neg"]), x),
        lambda: b.binary(random.choice(["add", "mul", "maximum"]), x, random.choice(twins)),
        lambda: b.binary(random.choice(["add", "mul"]), x, alike(random, b, x, inputs)),
        lambda: b.emit("softmax", [x], x.dtype, x.shape, dim=dim),
        lambda: b.emit("rms_norm", [x], x.dtype, x.shape, eps=0.5),
        lambda: b.reduce(random.choice(["sum", "max"]), x, {dim, random.randrange(len(x.shape))}),
        lambda: b.update_slice(x, b.unary("neg", part), dim, start, step),
        lambda: b.index(x, [b.binary("remainder", b.mul(b.iota(min(size, 3)), 5), size)], dim, False),
    ]
    if small and x.shape[-1] < 200:
        weight = b.reshape(b.slice(inputs[1], 0, 0, 3 * x.shape[-1]), (3, x.shape[-1]))
        choices += [lambda: b.matmul(b.reshape(x, (1, *x.shape)), b.transpose(weight))] * 2 * (len(x.shape) < 5)
        choices += [
            lambda: b.cat([random.choice(twins), part], dim),
            lambda: b.pad(x, ones, ones, 0.5),
            lambda: b.emit("upsample_nearest", [x], x.dtype, (*x.shape[:-1], 2 * x.shape[-1]), factors=(2,)),
        ]
    return random.choice(choices)()


@settings(max_examples=120)
@given(st.lists(SIZES, min_size=1, max_size=3), st.randoms(use_true_random=True))
def test_random_programs_match_aten(shape, random):
    def write(b, *inputs):
        values = [inputs[0]]
        for _ in range(random.randint(2, 14)):
            x = values[-1] if random.random() < 0.85 else random.choice(values)
            values.append(grow(random, b, x, values, inputs))
        last = values[-1]
        strides = torch.empty_permuted(last.shape, shuffled(random, len(last.shape))).stride()
        return [Output(last, strides), random.choice(values)]

    check(write, sample(*shape), sample(5000) / 2, counts=(2,))


def regrouped(random, shape):
    """A random shape with as many elements, which shows that by its factors."""
    factors = []
    for size in shape:
        factors += [*factored(random, content(size)), quotient(size, content(size))]
    random.shuffle(factors)
    cuts = sorted(random.choices(range(len(factors) + 1), k=random.randint(0, 3)))
    return [math.prod(factors[start:end]) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def grow_symbolic(random, b, x, values, pool, grown):
    """Each size stays positive while the symbols are. `grown` collects the ops that make more elements."""
    rank = len(x.shape)
    dim = random.randrange(rank)
    size, twins = x.shape[dim], [value for value in values if value.shape == x.shape]
    start, step = random.choice([0, size // 2, size - 1]), random.randint(1, 2)
    part = b.slice(x, dim, start, (size - start + step - 1) // step, step)
    ones = [int(d == dim) for d in range(rank)]
    choices = [
        lambda: b.reshape(x, regrouped(random, x.shape)),
        lambda: b.reshape(x, regrouped(random, x.shape)),
        lambda: b.permute(x, shuffled(random, rank)),
        lambda: b.permute(x, shuffled(random, rank)),
        lambda: part,
        lambda: b.flip(x, [dim]),
        lambda: b.unary(random.choice(["tanh", "relu", "neg"]), x),
        lambda: b.binary(random.choice(["add", "mul", "maximum"]), b.unary("sigmoid", x), random.choice(twins)),
        lambda: b.binary(random.choice(["add", "mul"]), x, alike(random, b, x, [None, pool])),
        lambda: b.emit("softmax", [x], x.dtype, x.shape, dim=dim),
        lambda: b.emit("rms_norm", [x], x.dtype, x.shape, eps=0.5),
        lambda: b.reduce(random.choice(["sum", "max"]), x, {dim, random.randrange(rank)}),
        lambda: b.emit("cumsum", [x], x.dtype, x.shape, dim=dim),
        lambda: b.update_slice(x, b.unary("neg", part), dim, start, step),
        lambda: b.index(x, [b.sub(b.iota(part.shape[dim]), 1)], dim, True),
    ]
    weight = b.reshape(b.slice(pool, 0, 0, 3 * x.shape[-1]), (3, x.shape[-1]))
    growing = [
        lambda: b.matmul(b.reshape(x, (1, *x.shape)), b.transpose(weight)),
        lambda: b.matmul(b.reshape(x, (1, *x.shape)), b.transpose(weight)),
        lambda: b.cat([random.choice(twins), part], dim),
        lambda: b.pad(x, ones, [n * (size % 2 if is_symbolic(size) else 1) for n in ones], 0.5),
        lambda: b.emit("upsample_nearest", [x], x.dtype, (*x.shape[:-1], 2 * x.shape[-1]), factors=(2,)),
    ]
    choice = random.choice(choices + growing * (len(grown) < 3))
    grown += [choice] * (choice in growing)
    return choice()


@settings(max_examples=60)
@given(st.lists(SYMBOLIC_SIZES, min_size=1, max_size=3), st.randoms(use_true_random=True))
def test_random_programs_built_once_match_aten_at_any_size(shape, random):
    def write(b, x, pool):
        values, grown = [x], []
        for _ in range(random.randint(2, 12)):
            x = values[-1] if random.random() < 0.85 else random.choice(values)
            values.append(grow_symbolic(random, b, x, values, pool, grown))
        last = values[-1]
        return [Output(last, dense_strides(last.shape, shuffled(random, len(last.shape)))), random.choice(values)]

    program = trace_symbolic(write, tuple(shape), (81 * math.prod(shape) + 9,))
    check_sizes(program, (1, 1, 1), (2, 17, 1), (random.randint(1, 9), random.randint(1, 9), 1))
