"""An accelerated object beside an untouched one that gets the same operations."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import torch

from accelshim import accel_report, enable_accel
from accelshim.testing.pipelines import tiny_inputs, tiny_pipeline
from tests.other_target import OTHER_TARGET

ROOT = Path(__file__).parents[2]
PRELUDE = "from accelshim import *\nfrom tests.core.twins import *\n"


def error(got, expected):
    got, expected = (torch.as_tensor(value).double() for value in (got, expected))
    assert got.shape == expected.shape
    return ((got - expected).norm() / expected.norm()).item()


def picture(pipe, name, **changes):
    return np.asarray(pipe(**{**tiny_inputs(name), **changes}, generator=torch.Generator().manual_seed(0))[0])


def report(obj):
    return accel_report(obj).to_dict()


def pixart(seed=0, **changes):
    """A denoiser with as few kinds of region as any, so that tests spend little on tracing."""
    import diffusers

    config = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 8, "cross_attention_dim": 16}
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return diffusers.PixArtTransformer2DModel(**{**config, "sample_size": 8, **changes}).eval()


def pixart_inputs(batch=2, height=8, width=8, tokens=5, features=16, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return {
        "hidden_states": torch.randn(batch, 4, height, width, generator=generator).to(dtype),
        "encoder_hidden_states": torch.randn(batch, tokens, features, generator=generator).to(dtype),
        "timestep": torch.arange(batch) + 3,
    }


@torch.no_grad()
def step(model, **changes):
    return model(**{**pixart_inputs(dtype=model.dtype), **changes}).sample


class Twins:
    """`run(obj)` gives the output that the two must agree on."""

    def __init__(self, make, run, before=lambda obj: None, compiled=True, **options):
        self.ours, self.twin, self.run = make(), make(), run
        self.both(before)
        enable_accel(self.ours, **{"strict": True, **options, **OTHER_TARGET})
        self.last = None
        self.check(compiled=compiled)

    @classmethod
    def of_model(cls, **options):
        return cls(pixart, step, **options)

    @classmethod
    def of_pipeline(cls, name, **options):
        return cls(lambda: tiny_pipeline(name), lambda pipe: picture(pipe, name), **options)

    def both(self, change):
        for obj in (self.ours, self.twin):
            with torch.random.fork_rng([]), torch.no_grad():
                torch.manual_seed(7)
                change(obj)

    def check(self, *, compiled=True):
        """Call both. Returns what ours traced and built for it."""
        before = report(self.ours)
        got, self.last = self.run(self.ours), self.run(self.twin)
        after = report(self.ours)
        assert error(got, self.last) < 1e-4
        if compiled:
            assert after["compiled_calls"] > before["compiled_calls"]
            assert after["eager_calls"] == before["eager_calls"], after["notes"]
        return sum(after[name] - before[name] for name in ("traces", "builds"))

    def after(self, change, **how):
        """Apply a change that must move the twin's output, and check."""
        previous = self.last
        self.both(change)
        work = self.check(**how)
        assert previous.shape != self.last.shape or error(previous, self.last) > 3e-4, "the change proves nothing"
        return work


def start(code, cwd=ROOT, prelude=PRELUDE, **environment):
    """A new Python process that has this module's names. `finish` gives what it prints last, as JSON."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    env = {**os.environ, "PYTHONPATH": path, **{name: str(value) for name, value in environment.items()}}
    command = [sys.executable, "-c", prelude + textwrap.dedent(code)]
    return subprocess.Popen(command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process, timeout=600):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return json.loads(out.splitlines()[-1])
