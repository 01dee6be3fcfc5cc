"""`accelshim check`."""

import contextlib
import io
import re

import diffusers
import pytest
import torch

from accelshim.cli import main
from tests.devices.remote import on


def check(*words):
    """The exit status, and what it says of stock and of accelshim."""
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
        status = main(["check", *words])
    stock, _, accelerated = text.getvalue().partition("With accelshim")
    return status, stock, accelerated


@on(alone=True)
def test_it_shows_what_stock_breaks_and_where():
    status, stock, accelerated = check("tiny:pixart-sigma", "--device", "mychip", "--no-compile", "--steps", "2")
    assert "Emulating mychip" in stock and "not on hardware" in stock
    assert re.search(r"breaks +no rng .* diffusers/utils/torch_utils.py:\d+", stock)
    assert re.search(r"breaks +no int64 .* transformers/models/t5/modeling_t5.py:\d+", stock)
    assert "differs" in stock
    assert status == 0 and "nothing breaks or stalls" in accelerated


@on(alone=True)
def test_it_compiles_with_the_stand_ins():
    words = ["--device", "neuron", "--stand-ins", "--steps", "2", "--set", "guidance_scale=1"]
    status, _, accelerated = check("tiny:flux2-klein", *words)
    assert status == 0 and re.search(r"[1-9]\d* compiled calls on the neuron target", accelerated)


@on(alone=True)
def test_what_is_left_fails_it():
    forward, seen = diffusers.UNet2DModel.forward, []

    def stalling(self, sample, timestep):
        seen.append(float(sample.max()))
        torch.ones(len(seen), device=sample.device).sum()
        return forward(self, sample, timestep)

    diffusers.UNet2DModel.forward = stalling
    status, _, accelerated = check("tiny:ddpm", "--device", "npu", "--no-compile", "--steps", "2")
    assert status == 1
    assert re.search(r"stalls +value read: 2 more with 2 more steps .*test_check.py:\d+", accelerated)
    assert re.search(r"stalls +.*new shapes .*test_check.py:\d+", accelerated)


@on("npu")
def test_a_device_that_is_present_is_used_and_compared_with_the_cpu(device):
    status, stock, accelerated = check("tiny:ddpm", "--device", "npu", "--no-compile", "--steps", "2")
    assert "Running on the real npu" in stock and re.search(r"breaks +Refused.*\.py:\d+", stock)
    assert status == 0 and "from the CPU's" in accelerated and "sync" not in accelerated


@on(alone=True)
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("./absent --device npu", "does not exist"),
        ("tiny:ddpm --device my-chip", "cannot name a device"),
        ("tiny:ddpm --device npu --target mindie", "MindIE-SD"),
        ("tiny:ddpm --device npu --attention nothing", "Valid choices"),
        ("tiny:ddpm --device mychip --stand-ins", "no stand-in"),
        ("tiny:ddpm --device cpu --emulate", "other than the CPU"),
    ],
)
def test_bad_input(words, message):
    status, said, _ = check(*words.split())
    assert status == 2 and message in said and "Stock" not in said
