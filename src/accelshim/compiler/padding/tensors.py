"""Between tensors at their true sizes and a bucket's, with no op on the device whose shape follows the true size."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from accelshim.compiler.program import Input, Program


def widened(tensor: torch.Tensor, like: Input, place: torch.device) -> torch.Tensor:
    """`tensor`, padded to the shape of a row-major input. One that lies so in memory already is not copied."""
    shape, strides = like.value.shape, like.strides
    if tensor.device.type == place.type and _has_room(tensor, shape, strides):
        return tensor.as_strided(shape, strides)
    padded = torch.zeros(shape, dtype=tensor.dtype, device="cpu")
    padded.as_strided(tensor.shape, strides).copy_(_on_host(tensor))
    return padded.to(place)


def _has_room(tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int]) -> bool:
    if any(size > 1 and a != b for size, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return False
    return (tensor.storage_offset() + shape[0] * strides[0]) * tensor.itemsize <= tensor.untyped_storage().nbytes()


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The memory that it spans is copied as it lies, since closing the gaps would be an op on the device."""
    if tensor.is_cpu or not tensor.numel():
        return tensor.cpu()
    shape, strides = tensor.shape, tensor.stride()
    return tensor.as_strided([_span(shape, strides)], [1]).cpu().as_strided(shape, strides)


def zeros(program: Program, place: torch.device) -> list[torch.Tensor]:
    """Inputs for a program with fixed sizes."""
    tensors = []
    for value, strides, host in program.inputs:
        memory = torch.zeros(_span(value.shape, strides), dtype=value.dtype, device="cpu")
        tensors.append((memory if host else memory.to(place)).as_strided(value.shape, strides))
    return tensors


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
