"""Lays out the kernels' arguments as in csrc/kernels.h. A tensor among the words stands for its address."""

from typing import NamedTuple

import torch

from accelshim.compiler.targets.native.ir.steps import DTYPE_CODES, double

POSTS = ("add", "mul", "scale", "relu", "silu", "gelu", "gelu_tanh")
MAX_POSTS, MAX_PRODUCTS, PRODUCT_WORDS = 6, 3, 61


class Call(NamedTuple):
    kernel: str
    words: list


def matrix(x):
    """[groups, rows, columns]"""
    return [x, DTYPE_CODES[x.dtype], max(x.shape[1], 1), *x.stride()]


def pixels(x):
    """[batch, channels, height, width], whose rows follow one another"""
    return [x, DTYPE_CODES[x.dtype], max(x.shape[2] * x.shape[3], 1), x.stride(0), x.stride(3), x.stride(1)]


def tensor4(x):
    return [0] * 6 if x is None else [x, DTYPE_CODES[x.dtype], *x.stride()]


def epilogue(out, posts, describe):
    """A post is a name, or a name and an operand."""
    words = [*describe(out), len(posts)]
    for name, *operand in posts:
        scalar = operand[0] if name == "scale" else 0.0
        other = describe(operand[0].expand(out.shape)) if name in ("add", "mul") else [0] * 6
        words += [POSTS.index(name), double(scalar), *other]
    return words + [0] * 8 * (MAX_POSTS - len(posts))


def matmul(a, products, variant=0):
    """`a` is [groups, rows, k]. A product is (b, out, posts), where b is [k, n] or [groups, k, n]."""
    words = [a.shape[0] * a.shape[1], a.shape[2], variant, *matrix(a), len(products)]
    for b, out, posts in products:
        words += [b, b.shape[-1], DTYPE_CODES[b.dtype], *b.stride()[-2:], b.stride(0) if b.dim() == 3 else 0]
        words += epilogue(out, posts, matrix)
    return Call("matmul", words + [0] * PRODUCT_WORDS * (MAX_PRODUCTS - len(products)))


def conv(
    x,
    weight,
    out,
    posts=(),
    *,
    stride=(1, 1),
    padding=(0, 0),
    dilation=(1, 1),
    affine=(0, 0),
    silu=False,
    upsample=1,
    variant=0,
):
    sizes = [*x.shape, weight.shape[0], *weight.shape[2:], *out.shape[2:], *stride, *padding, *dilation, variant]
    stage = [*affine, int(silu), upsample]
    return Call("conv", [*sizes, *stage, *tensor4(x), *tensor4(weight), *epilogue(out, posts, pixels)])


def attention(query, key, value, out, scale, mask=None, causal=False, may_round=False):
    (batch, heads, queries, depth), (_, kv_heads, keys, value_depth) = query.shape, value.shape
    mask = None if mask is None else mask.expand(batch, heads, queries, keys)
    sizes = [batch, heads, kv_heads, queries, keys, depth, value_depth, int(causal), double(scale)]
    tensors = [word for x in (query, key, value, mask, out) for word in tensor4(x)]
    return Call("attention", [*sizes, *tensors, int(may_round)])


def group_stats(x, groups, weight, bias, eps, scale, shift):
    sizes = [*x.shape, groups, DTYPE_CODES[weight.dtype], double(eps)]
    return Call("group_stats", [*sizes, *tensor4(x), weight, bias, scale, shift])


def is_address(word):
    return isinstance(word, torch.Tensor)
