"""The kinds of convolution that are more than one plain call of the kernel, and resizing."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from accelshim import enable_accel
from accelshim.compiler.targets.native.running.profiling import profile
from tests.native.harness import check, kinds, sample
from tests.passes.models import Alone


def conv(b, x, weight, bias, *, stride, padding, dilation, groups=1, transposed=False):
    attrs = {"stride": stride, "padding": padding, "dilation": dilation, "transposed": transposed}
    attrs |= {"output_padding": tuple((step - 1) * transposed for step in stride), "groups": groups}
    shape = torch.convolution(
        torch.empty(x.shape, device="meta"), torch.empty(weight.shape, device="meta"), None, **attrs
    )
    return b.emit("conv", [x, weight, bias], x.dtype, tuple(shape.shape), **attrs)


@settings(max_examples=120)
@given(st.data(), st.integers(1, 3), st.sampled_from([(1, 5, 19), (1, 17, 33), (3, 2, 4), (19, 1, 1)]), st.booleans())
def test_any_rank_groups_and_direction(data, rank, widths, transposed):
    def each(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    (groups, channels, filters), window = widths, each(1, 4)
    attrs = {"stride": each(1, 2), "padding": each(0, 2), "dilation": each(1, 1 if transposed else 2)}
    dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16]))
    x = sample(2, groups * channels, *each(7, 9), dtype=dtype)
    sides = (groups * channels, filters) if transposed else (groups * filters, channels)
    weight, bias = sample(*sides, *window, dtype=dtype), sample(groups * filters, dtype=dtype)
    labels = check(lambda b, *given: conv(b, *given, **attrs, groups=groups, transposed=transposed), x, weight, bias)
    assert "torch" not in kinds(labels) or (transposed and groups == 19)


@pytest.mark.parametrize("frames", [1, 2, 5])
@pytest.mark.parametrize("side", [3, 14])
def test_a_causal_convolution_reads_its_own_padding(frames, side):
    def write(b, x, weight, bias):
        padded = b.pad(b.unary("silu", x), (0, 0, 2, 1, 1), (0, 0, 0, 1, 1), 0)
        return conv(b, padded, weight, bias, stride=(1, 1, 1), padding=(0, 0, 0), dilation=(1, 1, 1))

    inputs = sample(2, 24, frames, side, side + 1), sample(20, 24, 3, 3, 3), sample(20)
    assert any("pad silu" in label for label in check(write, *inputs, counts=(1, 3)))


@pytest.mark.parametrize(("mode", "rank"), [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_resizing(mode, rank, channels_last):
    def resize(x):
        sizes = (7, 21, 4)[:rank], (19, 3, 1)[:rank]
        return [F.interpolate(x, size, mode=mode, align_corners=bool(n)) for n, size in enumerate(sizes)]

    x = sample(2, *(9, 10, 5)[:rank], 19).movedim(-1, 1) if channels_last else sample(2, 19, *(9, 10, 5)[:rank])
    with torch.no_grad():
        torch.testing.assert_close(enable_accel(Alone(resize), strict=True)(x), resize(x))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(
    ("layout", "width"), [(torch.contiguous_format, 1), (torch.contiguous_format, 37), (torch.channels_last, 37)]
)
def test_a_picture_that_shrinks_takes_one_step(mode, layout, width):
    def resize(x):
        return F.interpolate(x, (5, 11), mode=mode)

    x = sample(2, 3, 23, width).contiguous(memory_format=layout)
    with torch.no_grad(), profile() as timings:
        torch.testing.assert_close(enable_accel(Alone(resize), strict=True)(x), resize(x))
    assert {step.label.split()[1] for step in timings.steps if step.kind == "index"} == {"resample_twice"}
