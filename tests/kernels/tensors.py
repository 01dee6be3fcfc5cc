"""Tensors of awkward types and layouts, drawn from a seeded `random.Random`, and the check of a result."""

import torch
import torch.nn.functional as F

FLOATS = (torch.float32, torch.float32, torch.bfloat16, torch.float16)
THREADS = (1, 2, 3, 7)
ALL_THREADS = (*THREADS, 8, 16, 33, 64)
ACTIVATIONS = {"relu": F.relu, "silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def noise(rng, shape, order=None, dtype=None, scale=1.0, gaps=True):
    """`order` lists dimensions from the outermost. The storage is misaligned, has NaN in its gaps and no slack."""
    order = range(len(shape)) if order is None else order
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = step
        step = step * max(shape[dim], 1) + (rng.choice((0, 0, 3)) if gaps else 0)
    offset = rng.randint(1, 5)
    size = offset + 1 + sum(max(count - 1, 0) * stride for count, stride in zip(shape, strides, strict=True))
    x = torch.full((size,), torch.nan, dtype=dtype or rng.choice(FLOATS)).as_strided(shape, strides, offset)
    return x.copy_(torch.randn(shape, generator=torch.Generator().manual_seed(rng.getrandbits(32))) * scale)


def some_epilogue(rng, draw_operand):
    choices = [lambda: ("add", draw_operand()), lambda: ("mul", draw_operand()), lambda: ("scale", 0.5)]
    choices.append(lambda: (rng.choice(list(ACTIVATIONS)),))
    return [rng.choice(choices)() for _ in range(rng.choice((0, 1, 1, 2, 3, 6)))]


def apply_epilogue(x, ops):
    for name, *operand in ops:
        x = ACTIVATIONS[name](x) if name in ACTIVATIONS else x + operand[0] if name == "add" else x * operand[0]
    return x


def assert_matches(out, expected, tolerance=3e-6):
    """Within float32's error of the float64 result, plus one rounding to the output's type. Gaps must be untouched."""
    size = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    atol = tolerance * max(size, 1)
    torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(out.dtype).eps, atol=atol, equal_nan=True)
    whole = torch.empty(0, dtype=out.dtype).set_(out.untyped_storage())
    assert whole.isnan().sum() == whole.numel() - out.numel() + out.isnan().sum()
