"""Steering the compiler: a pass of your own, a decomposition, an op left to torch, and a fusion switched off."""

import torch

from accelshim import accel_report, enable_accel
from accelshim.testing.pipelines import tiny_inputs, tiny_pipeline

aten = torch.ops.aten


def drop_division_by_one(graph, device):
    """diffusers divides each attention's output by a factor that is nearly always 1."""
    ones = [node for node in graph.graph.find_nodes(op="call_function", target=aten.div.Tensor) if node.args[1] == 1]
    for node in ones:
        node.replace_all_uses_with(node.args[0])
        graph.graph.erase_node(node)
    return len(ones)


pipe = enable_accel(
    tiny_pipeline("pixart-sigma"),
    passes_before=[drop_division_by_one],
    decompositions={aten.silu.default: lambda x: x * torch.sigmoid(x)},
    leave_on_aten=[aten.gelu.default],
    disable=["native_siblings"],
)
pipe(**tiny_inputs("pixart-sigma"))
print(accel_report(pipe))
