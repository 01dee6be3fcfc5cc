"""The emulated device: what it refuses, what it counts, and that it computes."""

import copy
import inspect
import pickle
import runpy
from pathlib import Path

import pytest
import torch

from accelshim.base.errors import OptionError, UnavailableError
from accelshim.testing import Refused, emulate
from tests.devices.remote import on

FORBIDDEN = {
    "float64": lambda x: x.double(),
    "complex": lambda x: torch.polar(x, x),
    "int64": lambda x: x.long() + 1,
    "rng": torch.randn_like,
}
SYNCS = {
    "value read": lambda x: x[0].item(),
    "copy to the host": lambda x: x.tolist(),
    "size read": lambda x: x[x > 0],
}


def line_of(function):
    return f"{__file__}:{inspect.getsourcelines(function)[1]}"


@on("neuron")
@pytest.mark.parametrize("what", FORBIDDEN)
def test_it_refuses_what_the_record_forbids(device, what):
    x = torch.ones(3, device="neuron")
    with pytest.raises(Refused, match=rf"no {what}: .*test_emulation.py:\d+"):
        FORBIDDEN[what](x)
    with device.watch(refuse=False):
        assert FORBIDDEN[what](x).shape == (3,)
    assert {event.what for event in device.refusals} == {what}


@on("neuron")
@pytest.mark.parametrize("what", SYNCS)
def test_it_counts_syncs_with_their_line(device, what):
    with device.watch():
        x = torch.ones(3).to("neuron").exp()
        assert not device.syncs
        SYNCS[what](x)
    assert [(event.what, event.where) for event in device.syncs] == [(what, line_of(SYNCS[what]))]


@on("neuron")
def test_it_counts_new_shapes_with_their_line(device):
    def double(x): return x + x  # fmt: skip

    tensors = [torch.ones(size).to("neuron") for size in (2, 3, 2)]
    with device.watch(forget_shapes=True):
        for x in tensors:
            double(x)
    assert [event.what for event in device.new_shapes] == ["float32[2], float32[2]", "float32[3], float32[3]"]
    assert {event.where for event in device.new_shapes} == {line_of(double)}


@on("neuron")
def test_it_is_a_device_apart_from_the_host(device):
    x = torch.arange(6.0).view(2, 3).to("neuron")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    copies = [copy.deepcopy(x), pickle.loads(pickle.dumps(x)), x.cpu().to("neuron")]
    x.t()[1].zero_()
    assert x.tolist() == [[0, 0, 2], [3, 0, 5]] and "neuron" in repr(x)
    assert all(each.device == x.device and each.sum() == 15 for each in copies)


@on("neuron")
def test_one_device_a_process(device):
    assert emulate("neuron") is device
    with pytest.raises(UnavailableError, match="new process"):
        emulate("npu")


@on(alone=True)
def test_names():
    for wrong in ("cpu", "my chip", "sum", 3, ["npu"]):
        with pytest.raises(OptionError):
            emulate(wrong)
    x = torch.ones(2, device=emulate("mps").device)
    assert x.device.type == "emulated_mps" and (x.long() + 1).tolist() == [2, 2]
    with pytest.raises(Refused, match="float64"):
        x.double()


@on(alone=True)
def test_the_example_adds_a_device_in_under_thirty_lines():
    example = Path(__file__).parents[2] / "examples/add_a_device.py"
    assert len(example.read_text().splitlines()) < 30
    made = runpy.run_path(str(example))
    seen = made["accel_report"](made["pipe"]).to_dict()
    assert seen["device"] == "mychip" and seen["compiled_calls"] and "int64" not in seen["adapters"]
    assert abs(made["on_chip"] - made["on_cpu"]).max() < 1e-4
