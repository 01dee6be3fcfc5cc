"""A program is functional: it would not see its own write to one input through another that shares the memory."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch

from accelshim._torch_private.memory import read_address
from accelshim.base.errors import CompileError
from accelshim.compiler.executor import Compiled


def check_overlap(compiled: Compiled, args: Sequence[Any]) -> None:
    """Compares address ranges, since two storages can lie over the same memory. Raises CompileError."""
    tensors = compiled.binding.inputs(args)
    starts = list(map(read_address, tensors))
    order = sorted(range(len(starts)), key=starts.__getitem__)
    spans = [tensor.nbytes if tensor.is_contiguous() else _span(tensor) for tensor in tensors]
    reach = 0  # the highest end so far
    for position, index in enumerate(order):
        start = starts[index]
        if start < reach and spans[index]:
            for other in order[:position]:
                shared = starts[other] and start < starts[other] + spans[other]  # a lazy tensor has no address
                written = index in compiled.updated or other in compiled.updated
                if shared and written and tensors[index].device == tensors[other].device:
                    raise CompileError("it writes to a tensor that shares memory with another one that it uses")
        if start and start + spans[index] > reach:
            reach = start + spans[index]


def _span(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last. An empty tensor counts as contiguous."""
    strides = tensor.stride()
    return (sum(map(operator.mul, tensor.shape, strides)) - sum(strides) + 1) * tensor.itemsize
