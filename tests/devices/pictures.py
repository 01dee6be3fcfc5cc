"""Tiny pipelines beside their untouched twins."""

import collections

import diffusers
import numpy as np
import torch

from accelshim import accel_report, enable_accel
from accelshim.testing.pipelines import tiny_inputs, tiny_pipeline

LATENT = {"output_type": "latent"}


def build(name, scheduler=None, **config):
    pipe = tiny_pipeline(name)
    if scheduler is not None:
        use_scheduler(pipe, scheduler, **config)
    return pipe


def use_scheduler(pipe, scheduler, **config):
    pipe.scheduler = getattr(diffusers, scheduler).from_config(pipe.scheduler.config, **config)


def pair(name, place, scheduler=None, config=None, **options):
    """A pipeline with the adapters on `place`, and its stock twin on the CPU."""
    pipe, twin = (build(name, scheduler, **(config or {})) for _ in range(2))
    return enable_accel(pipe, device=place, **{"compile": False, **options}), twin


def run(pipe, **inputs):
    """The output for a global seed of 0."""
    torch.manual_seed(0)
    output = pipe(**inputs)[0]
    return output.cpu().float().numpy() if isinstance(output, torch.Tensor) else output


def draw(pipe, name, **changes):
    return run(pipe, **{**tiny_inputs(name), **changes})


def report(obj):
    return accel_report(obj).to_dict()


def distance(got, expected):
    assert np.isfinite(expected).all() and expected.std() > 0
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def assert_same(got, expected):
    error = distance(got, expected)
    assert error < 1e-4, f"relative error {error}"


def assert_portable(device, pipe, twin, inputs, steps):
    """`pipe` gives its twin's output, and has no sync at the second number of `steps` that it had not at the first."""
    syncs = []
    for count in steps:
        with device.watch():
            got = run(pipe, **{**inputs, "num_inference_steps": count})
        syncs.append(collections.Counter(device.syncs))
    assert_same(got, run(twin, **{**inputs, "num_inference_steps": steps[1]}))
    assert not syncs[1] - syncs[0], syncs[1] - syncs[0]
