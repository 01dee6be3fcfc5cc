import random

import pytest
import torch
import torch.nn.functional as F

from tests.kernels import calls
from tests.kernels.tensors import ALL_THREADS, THREADS, apply_epilogue, assert_matches, noise, some_epilogue

LAYOUTS = [(0, 1, 2, 3), (0, 2, 3, 1)]


def check(run, rng, image, filters, window, threads, *, stride=(1, 1), pads=(1, 1, 1, 1), dilation=(1, 1), upsample=1):
    """Every variant, with a drawn input stage and epilogue. `pads` are left, right, top and bottom."""
    batch, channels = image[:2]
    x = noise(rng, image, rng.choice([*LAYOUTS, LAYOUTS[1]]), gaps=rng.random() < 0.3)
    size = (channels * window[0] * window[1]) ** -0.5
    weight = noise(rng, (filters, channels, *window), rng.choice(LAYOUTS), scale=size, gaps=rng.random() < 0.2)
    seen, affine, silu = x.double(), (0, 0), rng.random() < 0.4
    if rng.random() < 0.4:
        affine = [noise(rng, (batch, channels, 1, 1), dtype=torch.float32, gaps=False) for _ in range(2)]
        seen = seen * affine[0] + affine[1]
    seen = (F.silu(seen) if silu else seen).repeat_interleave(upsample, 2).repeat_interleave(upsample, 3)
    expected = F.conv2d(F.pad(seen, pads), weight.double(), None, stride, 0, dilation)

    def operand():
        shape = rng.choice([(1, filters, 1, 1), (batch, filters, 1, 1), expected.shape])
        return noise(rng, shape, rng.choice(LAYOUTS), gaps=False)

    out, ops = noise(rng, expected.shape, rng.choice(LAYOUTS), gaps=False), some_epilogue(rng, operand)
    options = {"stride": stride, "padding": (pads[2], pads[0]), "dilation": dilation, "upsample": upsample}
    winograd = weight.shape[2:] == (3, 3) and weight.shape[1] >= 8 and {*stride, *dilation} == {1}
    for variant in range(3 if winograd else 1):
        out.fill_(torch.nan)
        run(calls.conv(x, weight, out, ops, affine=affine, silu=silu, variant=variant, **options), threads)
        assert_matches(out, apply_epilogue(expected, ops), 2e-5 if winograd else 3e-6)  # its transforms cost bits


@pytest.mark.parametrize("window", [(1, 1), (2, 2), (3, 3), (1, 5), (7, 3)], ids=str)
def test_any_strides_padding_and_dilation(run, window):
    rng = random.Random(str(window))
    for _ in range(14):
        image = (rng.randint(1, 2), rng.choice((1, 3, 16, 37, 80)), rng.randint(13, 16), rng.randint(9, 14))
        options = {"pads": (0, 0, 0, 0)}
        if rng.random() < 0.7:
            options = {name: (rng.randint(1, 2), rng.randint(1, 2)) for name in ("stride", "dilation")}
            options |= {"pads": [rng.randint(0, 3) for _ in range(4)], "upsample": rng.choice((1, 1, 2, 3))}
        check(run, rng, image, rng.choice((1, 4, 33, 70)), window, rng.choice(THREADS), **options)


@pytest.mark.parametrize("upsample", [1, 2, 3])
@pytest.mark.parametrize("pads", [(1, 1, 1, 1), (0, 2, 3, 0)], ids=str)
def test_three_by_three(run, upsample, pads):
    rng = random.Random(f"{upsample} {pads}")
    for _ in range(8):
        image = (
            rng.randint(1, 3),
            rng.choice((8, 16, 37, 150)),
            rng.randint(1, 18 // upsample),
            rng.randint(1, 18 // upsample),
        )
        check(run, rng, image, rng.choice((3, 32, 70)), (3, 3), rng.choice(THREADS), pads=pads, upsample=upsample)


@pytest.mark.parametrize("image", [(1, 16, 70, 130), (40, 24, 8, 8), (1, 600, 6, 6), (0, 16, 8, 8)], ids=str)
@pytest.mark.parametrize("threads", [1, 2, 64])
def test_long_and_empty_sizes(run, image, threads):
    check(run, random.Random(threads), image, 20, (3, 3), threads)


def test_the_threads_do_not_change_a_bit(run):
    rng = random.Random(0)
    x, weight = noise(rng, (2, 80, 30, 30)), noise(rng, (40, 80, 3, 3))
    outs = [torch.empty(2, 40, 28, 28) for _ in ALL_THREADS]
    for threads, out in zip(ALL_THREADS, outs, strict=True):
        run(calls.conv(x, weight, out), threads)
        assert torch.equal(out, outs[0])
