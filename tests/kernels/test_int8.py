"""The int8 matmul with each instruction. One that this CPU lacks is spelt portably, with the same layout and bias."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from accelshim.compiler.targets.native import cpu
from accelshim.compiler.targets.native.declarations import pack
from accelshim.compiler.targets.native.library.microkernels import INT8
from accelshim.compiler.targets.native.ops.matmul import integer_loops
from accelshim.compiler.targets.native.ops.quantizing import panel_bytes
from tests.kernels import calls
from tests.kernels.tensors import THREADS, noise
from tests.kernels.test_packed import multiply, weight

DOTS = tuple(INT8)
FEATURES = torch.cpu.get_capabilities()
if "-cpu max" in os.environ.get("KERNEL_TEST_EMULATOR", ""):
    FEATURES = {"dot": True, "i8mm": True}


def loops(dot, exact=False):
    fields = integer_loops(dot, exact).fields
    if not all(map(FEATURES.get, INT8[dot].features)):
        for name in ("quantize", "multiply"):
            fields[name] = fields[name]._replace(source="#define AS_PORTABLE_DOT\n" + fields[name].source)
    return pack("as_integer_loops", **fields)


def product(run, dot, a, b, threads=2):
    out = torch.empty(*a.shape[:2], b.shape[1])
    run(calls.matmul(a, [(b, out, [])], integers=loops(dot)), threads)
    return out


def error(got, expected):
    return float((got - expected).norm() / expected.norm())


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 7, 100, 77), (1, 50, 3100, 130), (1, 1100, 64, 5)], ids=str)
def test_any_layout_is_near_the_product_and_the_same_with_each_dot_product(run, shape):
    rng, (groups, rows, k, n) = random.Random(0), (1, *shape)[-4:]
    for order in ((0, 1, 2), (0, 2, 1)):
        a, b = noise(rng, (groups, rows, k), order), noise(rng, (1, k, n), order)[0]
        found = {dot: product(run, dot, a, b, rng.choice(THREADS)) for dot in DOTS}
        assert all(error(each, a.float() @ b.float()) < 1.3e-2 for each in found.values())
        assert all(torch.equal(found[dot], found["dotprod"]) for dot in ("avx512vnni", "avxvnni", "i8mm"))
        assert error(found["dotprod"], in_plain_torch(a, b)) < 1e-3


@pytest.mark.parametrize("dot", DOTS)
def test_kept_panels_give_the_same_bits(run, dot):
    rng, (k, n), integers = random.Random(0), (1700, 77), loops(dot)
    a, b, out = noise(rng, (1, 40, k)), noise(rng, (1, k, n), (0, 2, 1)), torch.empty(1, 40, n)
    panels = torch.empty(panel_bytes(k, n, integers), dtype=torch.uint8)
    run(calls.quantize("panels", b, panels, integers=integers), 3)
    expected, unread = product(run, dot, a, b[0]), calls.product(torch.full((k, n), torch.nan), out, [])
    fields = calls.matmul(a, [], integers=integers).args.fields | {"count": 1}
    fields["products"] = [pack("as_product", **unread.fields, panels=panels)]
    for threads in (1, 64):
        run(calls.Call("matmul", pack("as_matmul_args", **fields)), threads)
        assert torch.equal(out, expected)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)], ids=["gpt2", "linear"])
@pytest.mark.parametrize("size", [1e-5, 1.0, 1e4])
def test_blocks_are_within_half_a_step_of_the_weight(run, order, size):
    b = noise(random.Random(0), (2, 288, 21), order, torch.float32, size)
    b[0, :32, 0], b[1, 40, 3] = 0, torch.inf
    run(calls.quantize("blocks", b, blocks := torch.empty(2, 21, 9, 34, dtype=torch.uint8)), 3)
    scales, values = blocks[..., :2].contiguous().view(torch.float16).float(), b.mT.unflatten(-1, (9, 32))
    assert scales.isnan().nonzero().tolist() == [[1, 3, 1, 0]]
    assert not ((blocks[..., 2:].view(torch.int8) * scales - values).abs() > 0.501 * scales).any()
    assert not (scales > values.abs().amax(-1, keepdim=True) / 126.8 + 2**-24).any()


def rotation():
    """That of csrc/int8/rows.h, scaled to keep lengths."""
    matrix, index = torch.eye(64), torch.arange(64)
    for bit in range(6):
        is_subtracted = (index >> bit if bit % 2 else index >> bit ^ index >> bit + 1) & 1
        matrix = matrix[:, index ^ 1 << bit] + matrix * (1 - 2 * is_subtracted)
    return matrix / 8


def in_plain_torch(a, b):
    """The product as csrc/int8/int8.h describes it, with one scale for each slice of a row."""

    def rounded(rows):
        chunks = F.pad(rows, (0, -rows.shape[-1] % 64)).unflatten(-1, (-1, 64)) @ rotation()
        slices = [part.flatten(-2) for part in chunks.chunk(-(-rows.shape[-1] // 1536), -2)]
        scales = [part.abs().amax(-1, keepdim=True) / 127 for part in slices]
        return torch.cat([(part / scale).round() * scale for part, scale in zip(slices, scales, strict=True)], -1)

    return rounded(a.float()) @ rounded(b.T.float()).T


@pytest.mark.parametrize("dot", DOTS)
@pytest.mark.parametrize("size", [1e-24, 1.0, 1e24])
def test_the_greatest_sums_do_not_overflow(run, dot, size):
    """Rows meet themselves, and their opposites. Once rotated, they have 1 to 64 equal values in each chunk, which
    crowd first into one pair of csrc/int8/short_sums.h and then into one group."""
    order = torch.arange(64).view(2, 2, 4, 4).permute(0, 3, 2, 1).flatten()
    crowded = torch.ones(64, 64).tril()[:, order.argsort()]
    rows = (torch.cat([crowded, -crowded.flip(1)]) @ rotation().T).repeat(1, 24)
    for a, b in ((rows * size, rows), (rows, rows * size)):
        difference = product(run, dot, a[None], b.T)[0] / size - rows @ rows.T
        assert (difference.abs() / torch.outer(rows.norm(dim=1), rows.norm(dim=1))).max() < 2.5e-2


@pytest.mark.parametrize("dot", DOTS)
def test_operands_that_are_int8_already_are_multiplied_exactly(run, dot):
    b = weight("int8", (70, 1600))
    a = torch.randint(-128, 128, (1, 13, 1600), generator=torch.Generator().manual_seed(0)).float()
    a[0, 0], a[0, 1], b.data[0], b.values[0] = -128, 127, -128, -128
    multiply(run, random.Random(0), b, 13, a=a, tolerance=2e-7, integers=loops(dot, exact=True))


def test_a_packed_weight_gives_what_its_values_do(run):
    b, a, dot = weight("q4_k", (40, 1792)), noise(random.Random(0), (1, 9, 1792)), cpu.integer_dot() or "dotprod"
    out = torch.empty(1, 9, 40)
    run(calls.matmul(a, [(b._replace(values=b.values.T), out, [])], integers=loops(dot)), 2)
    assert error(out, product(run, dot, a, b.values.T)) < 1e-4


@pytest.mark.parametrize("dot", ["avx2", "dotprod"])
def test_outliers_and_a_mean_are_spread_out(run, dot):
    """With one scale for a row and no rotation, the rest of the row is rounded to a few steps, and the error is 0.2."""
    rng = random.Random(0)
    a, b = noise(rng, (1, 12, 512), dtype=torch.float32), noise(rng, (512, 40), dtype=torch.float32)
    a[..., 7], b[7] = 100, 0
    assert error(product(run, dot, a, b), a @ b) < 0.06
    a[..., 7] = 0
    b -= b.mean(0)
    assert error(product(run, dot, a + 10, b), a @ b) < 0.1  # 0.08 of it is the mean times the weights' rounding


@pytest.mark.parametrize("dot", DOTS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30, 0.0])
def test_one_row_reaches_no_other(run, dot, value):
    rng = random.Random(0)
    a, b = noise(rng, (1, 13, 900), dtype=torch.float32), noise(rng, (900, 40))
    before = product(run, dot, a, b)
    a[0, 4] = 0
    a[0, 4, 801] = value
    after, others = product(run, dot, a, b), torch.arange(13) != 4
    assert torch.equal(after[0, others], before[0, others])
    assert (after[0, 4].isfinite() == torch.tensor(value).isfinite()).all()
