"""Which operators are rewritten as others while tracing, and which composite ones are kept whole."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accelshim._torch_private import aten as private
from accelshim.base.errors import CompileError, OptionError
from accelshim.base.options import Options
from accelshim.compiler import fused_ops
from accelshim.compiler.aten.operators import all_overloads, overloads, written
from accelshim.devices.attention import without_flash

aten, prims = torch.ops.aten, torch.ops.prims

KEPT_WHOLE = (
    *(aten.linear.default, aten.matmul.default),
    *(aten.layer_norm.default, aten.group_norm.default, aten.rms_norm.default),
    *(aten.max_pool1d.default, aten.max_pool2d.default, aten.max_pool3d.default),
)

# Rare enough that the speed of torch's own Python decompositions does not matter.
BORROWED = (
    *(aten.grid_sampler_2d, aten.im2col, aten.pixel_shuffle, aten.pixel_unshuffle, aten.channel_shuffle),
    *(aten.linspace, aten.eye, aten.diag_embed, aten.index_fill, aten._weight_norm_interface),
    *(aten.nan_to_num, aten.log_sigmoid_forward, aten.logaddexp, aten.logit, aten.logsumexp, aten.frac, aten.celu),
    *(aten.softshrink, aten.hardshrink, aten.xlogy, aten.sinc, aten.heaviside, aten.deg2rad, aten.rad2deg),
    *(
        aten.aminmax,
        aten.nansum,
        aten.count_nonzero,
        aten.trace,
        aten.rot90,
        aten.addr,
        aten.linalg_cross,
    ),
    *(aten.native_layer_norm, aten.native_group_norm, aten.affine_grid_generator, aten._euclidean_dist, aten.col2im),
    *(aten.mse_loss, aten.nll_loss_forward, aten.block_diag, aten.unsafe_split_with_sizes, aten.logaddexp2),
)

INTERPOLATIONS = (aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d, aten.upsample_bicubic2d)

# Each has a twin, such as `diagonal_copy`, that is the view and then a copy.
COPIED_VIEWS = (aten.diagonal, aten.narrow, aten.expand, aten.permute, aten.unfold, aten.unsqueeze, aten.t)


def decompositions(options: Options) -> dict[Any, Callable[..., Any] | None]:
    """The table for `Recorder`. What the user leaves on ATen, or drops the decomposition of, stays whole."""
    table = dict(_defaults())
    named = options.attention not in ("auto", "sdpa")  # a kernel of the registry replaces SDPA, in eager code too
    table[aten.scaled_dot_product_attention.default] = functools.partial(_attention, named, fused_ops.sdpa_backends())
    for op, function in options.decompositions.items():
        if function is not None and not callable(function):
            raise OptionError(f"decompositions maps {op} to {function!r}: pass a function, or None to drop ours.")
        table.update(dict.fromkeys(overloads(op, "decompositions"), function))
    table.update(dict.fromkeys(all_overloads(options.leave_on_aten, "leave_on_aten")))
    # An op that may return its own argument, such as `reshape`, cannot be recorded whole.
    return {op: function for op, function in table.items() if function or not (op.is_view or written(op))}


@functools.cache
def _defaults() -> dict[Any, Callable[..., Any] | None]:
    theirs = private.decomposition_table
    borrowed = all_overloads(BORROWED, "")
    return {
        **dict.fromkeys(KEPT_WHOLE),
        **{op: theirs[op] for op in borrowed if op in theirs and not written(op)},
        aten.batch_norm.default: _batch_norm,
        aten.native_batch_norm.default: _refuse_hidden_update,
        **{getattr(aten, f"{view.__name__}_copy").default: functools.partial(_copied, view) for view in COPIED_VIEWS},
        aten.take.default: lambda x, index: aten.index.Tensor(x.reshape(-1), [index]),
        aten.one_hot.default: _one_hot,
        aten.dropout.default: lambda x, p, train: NotImplemented if train and p else x,
        aten._assert_tensor_metadata.default: lambda *args, **kwargs: None,
        aten._assert_scalar.default: lambda holds, message: None if holds is True else NotImplemented,
        **{
            packet.vec: functools.partial(_upsample, packet.default)
            for name in ("upsample_nearest{}d", "_upsample_nearest_exact{}d")
            for packet in (getattr(aten, name.format(rank)) for rank in (1, 2, 3))
        },
        **{packet.vec: functools.partial(_upsample, packet.default) for packet in INTERPOLATIONS},
        **dict.fromkeys(packet.default for packet in INTERPOLATIONS),
        aten.fill_diagonal_.default: _fill_diagonal,
        prims.convert_element_type.default: lambda x, dtype: aten._to_copy(x, dtype=dtype),
        prims.iota.default: _iota,
    }


def _attention(
    named: bool,
    around: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`around` holds the kernels that are enabled around the traced call. Torch's SDPA obeys those by itself."""
    if dropout_p:
        return NotImplemented
    backends = fused_ops.sdpa_backends()
    # On the CPU the only choice is whether flash attention is off, and the native target would not see that.
    if not named and (without_flash("cpu") if query.is_cpu else backends != around):
        return fused_ops.chosen_sdpa(query, key, value, attn_mask, scale, is_causal, enable_gqa, backends)
    return fused_ops.attention(query, key, value, attn_mask, scale, is_causal)


def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """Written out, because the kernels update the running statistics without their schemas saying so."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    mean, variance = running_mean, running_var
    if training:
        variance, mean = torch.var_mean(wide, [0, *range(2, x.dim())], correction=0)
        if running_mean is not None and x.numel():
            count = x.numel() // x.shape[1]
            running_mean.copy_(running_mean * (1 - momentum) + mean * momentum)
            running_var.copy_(running_var * (1 - momentum) + variance * (momentum * count / (count - 1)))
    channels = [-1] + [1] * (x.dim() - 2)
    scale = torch.rsqrt(variance.to(wide.dtype) + eps)
    scale = scale if weight is None else scale * weight
    if not training:  # one multiply-add, as torch's own kernel does it. A convolution takes that into its epilogue
        shift = -mean * scale if bias is None else bias - mean * scale
        return (wide * scale.reshape(channels) + shift.reshape(channels)).to(x.dtype)
    result = (wide - mean.reshape(channels)) * scale.reshape(channels)
    return (result if bias is None else result + bias.reshape(channels)).to(x.dtype)


def _refuse_hidden_update(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, *rest: Any) -> Any:
    if training and mean is not None:
        raise CompileError("it updates running statistics without declaring it")
    return NotImplemented


def _copied(view: Any, *args: Any, **kwargs: Any) -> Tensor:
    return view(*args, **kwargs).clone(memory_format=torch.contiguous_format)


def _fill_diagonal(x: Tensor, value: Any, wrap: bool = False) -> Any:
    if x.dim() != 2 or wrap:
        return NotImplemented
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return x.masked_fill_(rows[:, None] == columns, value)


def _upsample(op: Any, x: Tensor, sizes: list[int] | None, *rest: Any) -> Tensor:
    """`rest` is the scales, after `align_corners` if the op has that."""
    *settings, scales = rest
    if sizes is None:
        pairs = zip(x.shape[2:], scales or (), strict=True)
        sizes = [n * int(scale) if scale == int(scale) else torch.sym_int(n * scale) for n, scale in pairs]
    if x.shape[0] == 0:  # the shape rule of `op` fails on that
        return x.new_empty(*x.shape[:2], *sizes)
    return op(x, sizes, *settings, *(scales or ()))


def _one_hot(x: Tensor, num_classes: int = -1) -> Any:
    """Looking the classes up is what checks their range."""
    if num_classes < 0:
        return NotImplemented
    classes = torch.arange(num_classes, device=x.device)
    return (torch.embedding(classes[:, None], x) == classes).long()


def _iota(length: int, *, start: int, step: int, dtype: torch.dtype, device: Any, requires_grad: bool) -> Tensor:
    return torch.arange(start, start + length * step, step, dtype=dtype, device=device)
