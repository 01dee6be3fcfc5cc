"""Hooks that are made anew at each step share a trace for as long as they are equal."""

import functools

import pytest
import torch
from diffusers.hooks import HookRegistry, ModelHook
from torch import nn

from tests.core.edits import Host
from tests.core.twins import Twins


class Scale(ModelHook):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def new_forward(self, module, x):
        return self.fn_ref.original_forward(x) * self.factor

    def __call__(self, module, args, output):
        return output * self.factor

    def method(self, module, args, output):
        return output * self.factor


class Wrapper:
    def __init__(self, inner, factor):
        self.inner, self.factor = inner, factor

    def __call__(self, x):
        return self.inner(x) * self.factor


def scale(factor, module, args, output):
    return output * factor


def as_diffusers_does(layer, factor):
    registry = HookRegistry.check_if_exists_or_initialize(layer)
    registry.register_hook(Scale(factor), "scale")
    return lambda: registry.remove_hook("scale")


def around_forward(layer, factor):
    layer.forward = Wrapper(layer.forward, factor)
    return lambda: delattr(layer, "forward")


def forward_hook(make):
    return lambda layer, factor: layer.register_forward_hook(make(factor)).remove


ADDERS = {
    "diffusers' registry": as_diffusers_does,
    "an object around forward": around_forward,
    "a closure": forward_hook(lambda factor: lambda module, args, output: output * factor),
    "a partial": forward_hook(lambda factor: functools.partial(scale, factor)),
    "a bound method": forward_hook(lambda factor: Scale(factor).method),
    "an object": forward_hook(Scale),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x).tanh()


def make():
    torch.manual_seed(0)
    return Host(Block())


@pytest.mark.parametrize("name", ADDERS)
def test_an_equal_hook_needs_no_trace_and_another_takes_effect(name):
    factors = [2]

    @torch.no_grad()
    def run(model):
        remove = ADDERS[name](model.blocks.b0.layer, factors[-1])
        output = model(torch.linspace(-1, 1, 4))[0]
        remove()
        return output

    twins = Twins(make, run, target="torch")
    assert [twins.check() for _ in range(5)] == [0] * 5
    twins.after(lambda model: factors.append(-3))
