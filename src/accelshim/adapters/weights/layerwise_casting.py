"""diffusers' layerwise casting, whose hook casts a layer up before each call and down again after it.

A program cannot change a module. So for the length of the trace, the widened tensors shadow the stored ones.
"""

from __future__ import annotations

import types
from typing import Any

import torch

from accelshim.adapters.weights.layers import is_library_code
from accelshim.compiler.capture.stand_ins import StandIn


def find(function: types.FunctionType, hook: Any) -> StandIn | None:
    if is_library_code(function, "diffusers", "LayerwiseCastingHook.pre_forward"):
        return StandIn(_pre_forward, replaces=((torch.nn.Module, "to _apply"),))
    return (
        StandIn(_post_forward) if is_library_code(function, "diffusers", "LayerwiseCastingHook.post_forward") else None
    )


def _pre_forward(hook: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    for owner, name, tensor in _floats(module):
        if tensor.dtype != hook.storage_dtype:
            raise TypeError("a weight is not in the storage dtype, so the hook would change it")
        owner.__dict__[name] = tensor.to(hook.compute_dtype)
    return args, kwargs


def _post_forward(hook: Any, module: torch.nn.Module, output: Any) -> Any:
    for owner, name, _ in _floats(module):
        del owner.__dict__[name]
    return output


def _floats(module: torch.nn.Module) -> list[tuple[torch.nn.Module, str, torch.Tensor]]:
    """What `module.to(dtype)` casts."""
    found = []
    for owner in module.modules():
        for name, tensor in (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)):
            if tensor.is_floating_point():
                found.append((owner, name, tensor))
    return found
