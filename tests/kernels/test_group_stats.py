import random

import torch
import torch.nn.functional as F

from tests.kernels import calls
from tests.kernels.tensors import FLOATS, THREADS, noise


def normalized(run, x, groups, weight, bias, threads):
    scale, shift = (torch.empty(*x.shape[:2], 1, 1) for _ in range(2))
    run(calls.group_stats(x, groups, weight, bias, 1e-5, scale, shift), threads)
    return x.double() * scale + shift, scale


def test_any_sizes_types_and_layouts(run):
    rng = random.Random(0)
    for _ in range(40):
        groups, dtype = rng.choice((1, 3, 32)), rng.choice(FLOATS)
        shape = (rng.randint(0, 3), groups * rng.choice((1, 4, 5)), rng.randint(1, 30), rng.randint(2, 30))
        x = noise(rng, shape, rng.choice([(0, 1, 2, 3), (0, 2, 3, 1), (3, 1, 2, 0)]))
        weight, bias = (noise(rng, shape[1:2], dtype=dtype) for _ in range(2))
        result, _ = normalized(run, x, groups, weight, bias, rng.choice((*THREADS, 64)))
        expected = F.group_norm(x.double(), groups, weight.double(), bias.double())
        torch.testing.assert_close(result, expected, rtol=3e-6, atol=3e-6)


def test_a_large_mean_does_not_spoil_the_variance(run):
    x = noise(random.Random(0), (1, 8, 40, 40), dtype=torch.float32).add_(1e4)
    _, scale = normalized(run, x, 1, torch.ones(8), torch.zeros(8), 2)
    torch.testing.assert_close(
        scale[0, 0, 0, 0].double(), (x.double().var(correction=0) + 1e-5).rsqrt(), rtol=1e-6, atol=0
    )


def test_nan_stays_in_its_group(run):
    x = noise(random.Random(0), (2, 8, 5, 5))
    x[1, 5, 2, 2] = torch.nan
    result, _ = normalized(run, x, 2, torch.ones(8), torch.zeros(8), 2)
    assert torch.equal(result.isnan(), F.group_norm(x.double(), 2).isnan())
