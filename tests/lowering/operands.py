"""What a row's operands are, and the four forms in which each row is tried."""

import dataclasses
import math

import torch

N = "N"  # a size that is 3, or 0 in the empty form
FORMS = ("strided", "infinite", "broadcast bfloat16", "empty")


@dataclasses.dataclass(frozen=True)
class Operand:
    dtype: torch.dtype
    shape: tuple
    draw: object
    exact: bool = False  # its values are what the row is about, so no form changes them


def floats(*shape, dtype=torch.float32):
    return Operand(dtype, shape, lambda size: torch.randn(size) * 2)


def finite(*shape):
    """For the weights of a padded convolution: eager's kernels differ in whether the padding meets an infinity."""
    return Operand(torch.float32, shape, torch.randn, exact=True)


def positive(*shape):
    return Operand(torch.float32, shape, lambda size: torch.rand(size) * 3 + 0.25)


def complexes(*shape):
    return Operand(torch.complex64, shape, lambda size: torch.randn(size, dtype=torch.complex64))


def ints(*shape, low=-9, high=10, dtype=torch.int64):
    return Operand(dtype, shape, lambda size: torch.randint(low, high, size))


def bools(*shape):
    return Operand(torch.bool, shape, lambda size: torch.rand(size) < 0.5)


def given(values, dtype=None):
    tensor = torch.tensor(values, dtype=dtype)
    return Operand(tensor.dtype, tuple(tensor.shape), lambda size: tensor.clone(), exact=True)


def make(operand, form):
    shape = [size if size != N else 0 if form == "empty" else 3 for size in operand.shape]
    tensor = operand.draw(shape).to(operand.dtype)
    if form == "strided":
        return with_gaps(tensor)
    if form == "broadcast bfloat16":
        tensor = tensor.bfloat16() if tensor.dtype == torch.float32 else tensor
        return tensor[:1].expand(shape) if shape and not operand.exact else tensor
    if form == "infinite" and tensor.is_floating_point() and tensor.numel() > 12 and not operand.exact:
        specials = torch.tensor([math.inf, -math.inf, math.nan, -0.0], dtype=tensor.dtype)
        tensor.view(-1)[torch.randperm(tensor.numel() // 2)[:4]] = specials
        if tensor.dim() > 1:
            tensor.view(-1, shape[-1])[-1] = -math.inf
    return tensor


def with_gaps(tensor):
    """The same values with their dimensions in reverse order, a gap after each, and at an odd address."""
    if not tensor.dim():
        return tensor
    memory = tensor.new_zeros([2 * size + 1 for size in reversed(tensor.shape)])
    return memory[(slice(1, None, 2),) * tensor.dim()].permute(*reversed(range(tensor.dim()))).copy_(tensor)
