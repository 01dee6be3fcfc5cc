import random

import pytest
import torch

from tests.kernels import calls
from tests.kernels.tensors import (
    ACTIVATIONS,
    ALL_THREADS,
    THREADS,
    apply_epilogue,
    assert_matches,
    noise,
    some_epilogue,
)

GEMM, TRANSPOSED, GEMV = 1, 2, 3  # as in matmul.c


def product(rng, groups, rows, k, n, own_b=False, order=None):
    def operand():
        shape = rng.choice([(1, 1, n), (groups, 1, n), (groups, rows, 1), (groups, rows, n)])
        return noise(rng, shape, rng.choice([(0, 1, 2), (0, 2, 1)]))

    b = noise(
        rng,
        (groups if own_b else 1, k, n),
        order or rng.choice([(0, 1, 2), (0, 2, 1), (0, 2, 1), (1, 2, 0)]),
        scale=max(k, 1) ** -0.5,
    )
    out = noise(rng, (groups, rows, n), rng.choice([(0, 1, 2), (0, 1, 2), (0, 2, 1), (1, 2, 0)]))
    return b if own_b else b[0], out, some_epilogue(rng, operand)


def check(run, a, products, threads):
    """The form that the kernel chooses, and each that can serve this many rows."""
    rows = a.shape[1]
    last = 0 if len(a) * rows <= 4 else GEMV if rows <= 32 else TRANSPOSED if rows <= 256 else GEMM
    for variant in range(last + 1):
        for _, out, _ in products:
            out.fill_(torch.nan)
        run(calls.matmul(a, products, variant), threads)
        for b, out, ops in products:
            assert_matches(out, apply_epilogue(a.double() @ b.double(), ops))


@pytest.mark.parametrize("rows", [(1, 1), (2, 13), (5, 6), (14, 70), (71, 300)], ids=str)
def test_any_types_layouts_and_epilogues(run, rows):
    rng = random.Random(rows[0])
    for _ in range(20):
        groups, count, k = rng.choice((1, 1, 2, 3)), rng.randint(*rows), rng.choice((1, 7, 64, 100, 333))
        a = noise(rng, (groups, count, k), rng.choice([(0, 1, 2), (0, 1, 2), (0, 2, 1), (1, 2, 0)]))
        sizes = [rng.choice((1, 5, 64, 77, 200)) for _ in range(rng.randint(1, 3))]
        check(run, a, [product(rng, groups, count, k, n, rng.random() < 0.2) for n in sizes], rng.choice(THREADS))


@pytest.mark.parametrize(
    "shape", [(1200, 40, 70), (1, 50, 5000), (8, 2100, 610), (100, 1500, 130), (0, 8, 8), (8, 0, 8), (8, 8, 0)], ids=str
)
@pytest.mark.parametrize("threads", [1, 2, 64])
def test_long_and_empty_sizes(run, shape, threads):
    rng = random.Random(threads)
    m, k, n = shape
    check(run, noise(rng, (1, m, k)), [product(rng, 1, m, k, n)], threads)


@pytest.mark.parametrize("rows", [13, 32, 77, 129, 256])
@pytest.mark.parametrize("threads", [1, 2, 64])
def test_tens_of_rows_by_linear_weights(run, rows, threads):
    """These run transposed too. The depth takes several slices, and the columns wide, narrow and ragged tasks."""
    rng = random.Random(rows * threads)
    k = rng.choice((50, 801, 1700))
    a = noise(rng, (1, rows, k), rng.choice([(0, 1, 2), (0, 2, 1)]))
    products = [product(rng, 1, rows, k, n, order=(0, 2, 1)) for n in (481, 7, 148)]
    check(run, a, products, threads)


@pytest.mark.parametrize("names", ["", "add", "add mul add", "mul silu mul add", "add mul silu"])
def test_dense_floats_throughout_the_epilogue(run, names):
    """The last ops are then done on the way to the output."""
    a, b, out = torch.randn(2, 21, 30), torch.randn(30, 200), torch.empty(2, 21, 200)
    operands = iter([torch.randn(1, 1, 200), torch.randn(2, 1, 200), torch.randn(2, 21, 200)])
    ops = [(name,) if name == "silu" else (name, next(operands)) for name in names.split()]
    check(run, a, [(b, out, ops)], 2)


@pytest.mark.parametrize("shape", [(1, 20, 34), (2, 75, 900), (1, 301, 1300)], ids=str)
def test_bfloat16_on_both_sides(run, shape):
    rng = random.Random(0)
    groups, rows, k = shape
    a = noise(rng, shape, dtype=torch.bfloat16, gaps=False)
    weights = [noise(rng, (groups, k, n), (0, 2, 1), torch.bfloat16, k**-0.5, gaps=False) for n in (5, 130)]
    check(run, a, [(b, noise(rng, (groups, rows, b.shape[2])), [("silu",)]) for b in weights], 2)


def test_long_sums_of_bfloat16_do_not_drift(run):
    """Arm's instruction does not round to the nearest. Products of one sign would add up any bias that it had."""
    rng = random.Random(0)
    a, b = (noise(rng, (1, rows, 8192), dtype=torch.bfloat16, gaps=False).abs_() for rows in (14, 20))
    check(run, a, [(b[0].T, torch.empty(1, 14, 20), [])], 2)


@pytest.mark.parametrize(
    ("m", "k", "n"), [*((m, 300, 333) for m in (1, 8, 64, 130, 600)), (40, 1700, 50), (2100, 600, 20)]
)
@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["gpt2", "linear"])
def test_the_threads_do_not_change_a_bit(run, m, k, n, order):
    """Many threads share the depth of a thin one, and the packed weights of a tall one."""
    rng = random.Random(0)
    a, b, bias = noise(rng, (1, m, k)), noise(rng, (k, n), order), noise(rng, (n,))
    outs = [torch.empty(2, 1, m, n) for _ in ALL_THREADS]
    for threads, out in zip(ALL_THREADS, outs, strict=True):
        run(calls.matmul(a, [(b, out[0], []), (b, out[1], [("add", bias), ("silu",)])]), threads)
        assert torch.equal(out, outs[0])


@pytest.mark.parametrize("m", [2, 32, 40])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["gpt2", "linear"])
def test_nan_and_infinity_reach_only_their_own_rows_and_columns(run, m, order):
    rng = random.Random(0)
    a, b = noise(rng, (1, m, 37)), noise(rng, (37, 21), order)
    a[0, 1, 36], b[36, 20], b[0, 3] = torch.nan, torch.inf, -torch.inf
    check(run, a, [(b, noise(rng, (1, m, 21)), [])], 2)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_over_the_whole_range(run, name):
    sizes = torch.cat([torch.linspace(0, 100, 5000), torch.logspace(-30, 30, 200)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.inf, torch.nan])])
    out = torch.empty(1, 1, len(x))
    run(calls.matmul(torch.ones(1, 1, 1), [(x[None], out, [(name,)])]), 1)
    torch.testing.assert_close(out[0, 0].double(), ACTIVATIONS[name](x.double()), rtol=5e-7, atol=2e-7, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_halves_widen_exactly_and_round_as_torch_does(run, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    wide = torch.empty(1, 1, len(every))
    run(calls.matmul(torch.ones(1, 1, 1), [(every[None], wide, [])]), 2)
    torch.testing.assert_close(wide[0, 0], every.float(), rtol=0, atol=0, equal_nan=True)

    x = torch.cat([wide[0, 0], wide[0, 0, 1:] / 2 + wide[0, 0, :-1] / 2, wide[0, 0] * 1.003])  # with every tie
    narrow = torch.empty(1, 1, len(x), dtype=dtype)
    run(calls.matmul(torch.ones(1, 1, 1), [(x[None], narrow, [])]), 2)
    torch.testing.assert_close(narrow[0, 0], x.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_a_weight_in_an_unknown_format_is_refused_and_nothing_is_written(run):
    out, weight = torch.zeros(1, 2, 4), torch.ones(3, 4, dtype=torch.int16)
    run(calls.matmul(torch.ones(1, 2, 3), [(weight, out, [])]), 2, "AS_UNKNOWN_FORMAT")
    run(calls.conv(torch.ones(1, 3, 2, 1), weight.T[..., None, None], out.mT[..., None]), 2, "AS_UNKNOWN_FORMAT")
    assert not out.any()
