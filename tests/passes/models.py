"""The smallest thing that `enable_accel` takes: a diffusers model that is a stack of the given blocks."""

import torch
import torch.nn.functional as F
from diffusers import ModelMixin
from torch import nn

WIDTH = 8


def written_gelu(x):
    return 0.5 * x * (1 + torch.erf(x / 2**0.5))


class Block(nn.Module):
    """Two layers, with `between` run on the first one's result."""

    def __init__(self, between=F.gelu):
        super().__init__()
        self.first, self.second, self.between = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), between

    def forward(self, x):
        return x + x * self.second(self.between(self.first(x)))


class Stack(ModelMixin):
    def __init__(self, *betweens, block=Block):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.blocks = nn.ModuleList(map(block, betweens or [F.gelu]))
        self.requires_grad_(False)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class _Op(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.zeros(1))

    def forward(self, *tensors):
        return self.function(*tensors)


class Alone(ModelMixin):
    """A model whose one region is that function."""

    def __init__(self, function):
        super().__init__()
        self.blocks = nn.ModuleList([_Op(function), _Op(function)])

    def forward(self, *tensors):
        return self.blocks[0](*tensors)


def rows(count=5):
    return torch.randn(2, count, WIDTH, generator=torch.Generator().manual_seed(count))


def gelu_becomes_relu(graph, device):
    """A deliberately wrong pass."""
    nodes = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.gelu.default)
    for node in nodes:
        node.target, node.kwargs = torch.ops.aten.relu.default, {}
    return len(nodes)
