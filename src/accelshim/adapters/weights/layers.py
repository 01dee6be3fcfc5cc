"""What the stand-ins for quantized layers share."""

from __future__ import annotations

import types
from typing import Any

import torch

from accelshim.compiler.capture.origins import home


def is_library_code(function: Any, package: str, name: str) -> bool:
    """Whether it is the function that this package defines under that qualified name, and no replacement."""
    is_function = isinstance(function, types.FunctionType)
    return is_function and function.__code__.co_qualname == name and home(function).startswith(f"{package}.")


def is_plain(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def is_quantized(layer: torch.nn.Module) -> bool:
    return any(not is_plain(weight) or weight.itemsize == 1 for weight in layer.parameters())


def without_subclass(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory. Only for a subclass that has memory of its own."""
    return torch.Tensor.as_subclass(tensor, torch.Tensor)
