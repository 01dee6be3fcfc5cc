"""A model of one region, which computes what its caller says."""

import diffusers
import torch


class Layer(torch.nn.Linear):
    def forward(self, x, then):
        return then(super().forward(x))


class Model(diffusers.ModelMixin):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = Layer(4, 4).requires_grad_(False)

    def forward(self, x, then=torch.tanh):
        return self.layer(x, then)
