"""Resizing picks the pixels that torch picks. That depends on the scale's last bits, the sizes and the layout."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F

from accelshim import enable_accel
from tests.core.twins import report
from tests.lowering.harness import lowered, mismatches
from tests.passes.models import Alone

MODES = {
    1: ("nearest", "nearest-exact", "linear"),
    2: ("nearest", "nearest", "nearest-exact", "bilinear", "bicubic"),
    3: ("nearest", "nearest-exact", "trilinear"),
}


def picture(shape, channels_last, dtype=torch.float32):
    x = torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 4
    return (x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x).to(dtype)


def drawn(seed):
    draw = random.Random(seed)
    rank = draw.choice([1, 2, 2, 3])
    mode, sizes = draw.choice(MODES[rank]), [draw.randint(2, (90, 45, 9)[rank - 1]) for _ in range(rank)]
    if draw.random() < 0.7:
        scales = (1.0, 2.0, 1.01, 1.05, 2.01, 2.05, 3.02, 0.7, 1.1, 4 / 3, draw.uniform(0.5, 3.5))
        settings = {"scale_factor": [draw.choice(scales) for _ in sizes]}
    else:
        settings = {"size": [draw.randint(1, 3 * size) for size in sizes]}
    if "nearest" not in mode:
        settings["align_corners"] = draw.random() < 0.3
    dtype = draw.choice([torch.float32, torch.float64, *[torch.bfloat16, torch.uint8] * ("nearest" in mode)])
    x = picture((1, draw.choice([1, 3, 4]), *sizes), draw.random() < 0.5, dtype)
    name = f"{mode} {settings} of {dtype} {tuple(x.shape)} with strides {x.stride()}"
    return lowered(functools.partial(F.interpolate, mode=mode, **settings), x, name=name)


@pytest.mark.parametrize(("target", "count"), [("torch", 200), ("native", 30)])
def test_drawn_scales_and_sizes(target, count):
    cases = [drawn(seed) for seed in range(count)]
    assert not any(case.calls for case in cases)
    assert not mismatches(target, cases)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("target", ["torch", "native"])
def test_a_picture_of_bytes(mode, target):
    def resize(x):
        return [F.interpolate(x, scale_factor=scale, mode=mode) for scale in (0.6, 1.05, 2.05)]

    x, model = (picture((1, 3, 19, 17), False) * 60).byte(), enable_accel(Alone(resize), strict=True, target=target)
    with torch.no_grad():
        assert all(map(torch.equal, model(x), resize(x))) and report(model)["compiled_calls"] == 1


def test_whole_factors_whose_step_is_rounded_down():
    resizings = [functools.partial(F.interpolate, scale_factor=factor) for factor in (3, 7, 41, 47, 55)]
    assert not mismatches("torch", [lowered(resize, picture((1, 1, 9), False)) for resize in resizings])


@pytest.mark.parametrize(("mode", "scale"), [("nearest", 2.05), ("nearest", 1.05), ("bilinear", 1.05)])
def test_one_trace_serves_sizes_on_both_sides_of_torchs_special_cases(mode, scale):
    def resize(x):
        return F.interpolate(x, scale_factor=scale, mode=mode)

    model = enable_accel(Alone(resize), strict=True, target="torch")
    with torch.no_grad():
        for sizes in ((19, 17), (41, 19), (18, 130), (40, 45), (7, 9)):
            x = picture((2, 3, *sizes), False)
            torch.testing.assert_close(model(x), resize(x), rtol=2e-5, atol=2e-5)
    found = report(model)
    assert (found["traces"], found["compiled_calls"]) == (1, 5)
