"""The kernels' arguments for torch tensors. A tensor among the words stands for its address."""

from typing import NamedTuple

import torch

from accelshim.compiler.targets.native.declarations import CONSTANTS, Struct, pack
from accelshim.compiler.targets.native.ir.steps import DTYPE_CODES


class Call(NamedTuple):
    kernel: str
    args: Struct


def named(names, values):
    return dict(zip(names.split(), values, strict=True))


def _matrix(x, rows, strides):
    strides = named("group_stride row_stride col_stride", strides)
    return pack("as_matrix", data=x, dtype=DTYPE_CODES[x.dtype], group_rows=max(rows, 1), **strides)


def matrix(x):
    """[groups, rows, columns]"""
    return _matrix(x, x.shape[1], x.stride())


def pixels(x):
    """[batch, channels, height, width], whose rows follow one another"""
    return _matrix(x, x.shape[2] * x.shape[3], (x.stride(0), x.stride(3), x.stride(1)))


def tensor4(x):
    return (
        pack("as_tensor4") if x is None else pack("as_tensor4", data=x, dtype=DTYPE_CODES[x.dtype], strides=x.stride())
    )


def epilogue(out, ops, describe):
    """An op is a name, or a name and an operand."""
    packed = []
    for name, *operand in ops:
        fields = {"scalar": operand[0]} if name == "scale" else {}
        if name in ("add", "mul"):
            fields = {"operand": describe(operand[0].expand(out.shape))}
        packed.append(pack("as_epilogue_op", kind=CONSTANTS[f"AS_{name.upper()}"], **fields))
    return pack("as_epilogue", out=describe(out), count=len(ops), ops=packed)


class Packed(NamedTuple):
    """A quantized weight. `values` is what it stands for, and is laid out as `data` is."""

    values: torch.Tensor
    data: torch.Tensor
    packing: Struct


def product(b, out, ops):
    if isinstance(b, Packed):
        fields = product(b.values, out, ops).fields
        return pack("as_product", **fields | {"b": b.data, "b_dtype": CONSTANTS["AS_PACKED"], "packing": b.packing})
    strides = named("b_k_stride b_n_stride b_group_stride", [*b.stride()[-2:], b.stride(0) if b.dim() == 3 else 0])
    fields = {"b": b, "n": b.shape[-1], "b_dtype": DTYPE_CODES[b.dtype], **strides}
    return pack("as_product", **fields, epilogue=epilogue(out, ops, matrix))


def matmul(a, products, variant=0, **fields):
    """`a` is [groups, rows, k]. A product is (b, out, ops), where b is [k, n] or [groups, k, n]."""
    sizes = {"m": a.shape[0] * a.shape[1], "k": a.shape[2], "count": len(products)}
    packed = [product(*each) for each in products]
    return Call("matmul", pack("as_matmul_args", **sizes, **fields, variant=variant, a=matrix(a), products=packed))


def quantize(form, b, out, **fields):
    """`b` is [groups, k, n]."""
    weight = product(b, b, [])
    return Call(
        f"quantize_{form}", pack("as_quantize_args", groups=len(b), k=b.shape[1], out=out, weight=weight, **fields)
    )


def conv(
    x, weight, out, ops=(), *, stride=(1, 1), padding=(0, 0), dilation=(1, 1), affine=(0, 0), upsample=1, **fields
):
    stored = tensor4(weight.values if isinstance(weight, Packed) else weight)
    if isinstance(weight, Packed):
        stored = pack("as_tensor4", **stored.fields | {"data": weight.data, "dtype": CONSTANTS["AS_PACKED"]})
        weight, fields["packing"] = weight.values, weight.packing
    fields |= named("batch channels height width", x.shape)
    fields |= named("filters kernel_h kernel_w out_h out_w", [weight.shape[0], *weight.shape[2:], *out.shape[2:]])
    fields |= named("stride_h stride_w pad_top pad_left dilation_h dilation_w", [*stride, *padding, *dilation])
    fields |= named("scale shift upsample x weight", [*affine, upsample, tensor4(x), stored])
    return Call("conv", pack("as_conv_args", **fields, epilogue=epilogue(out, ops, pixels)))


def attention(query, key, value, out, scale, mask=None, causal=False, may_round=False):
    fields = named("batch heads queries depth kv_heads keys value_depth", [*query.shape, *value.shape[1:]])
    mask = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
    fields |= named("query key value mask out", map(tensor4, (query, key, value, mask, out)))
    return Call("attention", pack("as_attention_args", **fields, causal=causal, scale=scale, may_round=may_round))


def group_stats(x, groups, weight, bias, eps, scale, shift):
    fields = named("batch channels height width weight bias scale shift", [*x.shape, weight, bias, scale, shift])
    fields |= {"groups": groups, "affine_dtype": DTYPE_CODES[weight.dtype], "eps": eps, "x": tensor4(x)}
    return Call("group_stats", pack("as_group_stats_args", **fields))


def is_address(word):
    return isinstance(word, torch.Tensor)
