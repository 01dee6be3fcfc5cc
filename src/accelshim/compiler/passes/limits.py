"""Whether a graph, once repaired, keeps to its device's record. One that does not runs eager, under the adapters."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from accelshim._torch_private import devices as private
from accelshim.base.errors import CompileError
from accelshim.base.options import Options
from accelshim.compiler.passes.match import is_aten, val
from accelshim.devices import Device
from accelshim.devices.limits import is_arithmetic, is_random


def check_limits(graph: GraphModule, place: torch.device, device: Device, options: Options, *, has_host: bool) -> None:
    """Raises CompileError. Without `has_host`, as in a program, what eager computes on the host runs on the device."""
    if place.type == "cpu":
        return
    for node in graph.graph.nodes:
        if is_aten(node) and node.users and (need := _unmet_need(node, device, options, has_host)):
            raise CompileError(f"{node.target} needs {need}, which on {device.name} only eager code can have")


def _unmet_need(node: Node, device: Device, options: Options, has_host: bool) -> str | None:
    def on_device(nodes: list[Node]) -> list[torch.Tensor]:
        tensors = (x for x in private.tree_leaves([val(each) for each in nodes]) if isinstance(x, torch.Tensor))
        return [x for x in tensors if not x.is_cpu or (x.dim() and not has_host)]

    op: Any = node.target
    operands, results = on_device(node.all_input_nodes), on_device([node])
    dtypes = {tensor.dtype for tensor in (*operands, *results)}
    if is_random(op) and not all(x.is_cpu for x in results) and device.draws_on_host(options.host_rng):
        return "noise from the host"
    if not device.float64 and dtypes & {torch.float64, torch.complex128}:
        return "float64 on the host"
    if not device.complex and any(dtype.is_complex for dtype in dtypes) and not op.is_view:
        return None if op is private.UNSAFE_VIEW else "complex numbers"
    if not device.int64 and is_arithmetic(op) and any(tensor.dtype is torch.int64 for tensor in operands):
        return "int64 arithmetic"
    return None
