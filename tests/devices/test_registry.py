"""Records, probes, the choice of a device, and the housekeeping calls."""

import dataclasses
import importlib.metadata
import re
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch

from accelshim import AccelWarning, Device, device_count, devices, get_device, randn_tensor, register_device
from accelshim.base.errors import OptionError, UnavailableError
from accelshim.devices import probes, registry
from accelshim.devices.selection import resolve_device
from tests.devices.remote import on


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(probes, "_verdicts", {})


def test_the_docs_give_the_records_in_the_order_of_auto():
    page = (Path(__file__).parents[2] / "docs/devices.md").read_text().partition("## Records")[2].partition("\n## ")[0]
    header, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in re.findall(r"^\| .*", page, re.M))
    records = [*registry.records().values(), get_device("other")]
    assert header[2:] == [record.name for record in records]
    for field, _, *cells in rows:
        values = (getattr(record, field) for record in records)
        assert cells == [{"True": "yes", "False": "no"}.get(str(value), str(value)) for value in values], field


def test_an_unknown_device_gets_every_restriction():
    chip = get_device("mychip:3")
    assert not (chip.float64 or chip.complex or chip.int64 or chip.rng or chip.training)
    assert chip.host_timesteps and chip.static_shapes and chip.chunk_as_slices and chip.default_target == "torch"


def test_registering():
    chip = register_device(Device("mychip", float64=True))
    assert get_device("mychip") is chip
    register_device(Device("mychip", float64=True))
    with pytest.raises(OptionError, match="replace=True"):
        register_device(Device("mychip"))
    assert get_device("mychip").float64
    register_device(dataclasses.replace(get_device("xpu"), float64=True), replace=True)
    assert get_device(torch.device("xpu")).float64


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda: register_device("mychip"), "takes a Device"),
        (lambda: Device("my chip"), "cannot name a device"),
        (lambda: Device("auto"), "cannot name a device"),
        (lambda: Device("mychip", float64="no"), "pass a bool"),
        (lambda: get_device(0), "pass a name"),
        (lambda: resolve_device("cdua"), "Did you mean 'cuda'.*neuron"),
        (lambda: resolve_device("cpu:x"), "write 'cpu'"),
        (lambda: randn_tensor((3, 2), [torch.Generator()] * 2), "2 generators"),
    ],
)
def test_bad_input(wrong, message):
    with pytest.raises(OptionError, match=message):
        wrong()


def test_entry_points_add_devices_and_a_broken_one_is_skipped(monkeypatch, tmp_path):
    (tmp_path / "chip_plugin.py").write_text("from accelshim import Device\nCHIP = Device('plugged', rng=True)\n")
    (info := tmp_path / "chip_plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: chip_plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[accelshim.devices]\nbroken = chip_plugin:NO\nplugged = chip_plugin:CHIP\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_plugins", {})
    importlib.invalidate_caches()
    with pytest.warns(AccelWarning, match="chip_plugin:NO"):
        assert get_device("plugged").rng


def test_an_absent_device_says_what_to_install():
    assert device_count("neuron") == 0
    with pytest.raises(UnavailableError, match=r"torch_neuronx.*install it.*Valid choices here: auto.*cpu"):
        resolve_device("neuron")


def test_a_probe_runs_once_and_keeps_its_reason(monkeypatch, tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise OSError('libhccl.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    assert "libhccl.so" in probes.device_problem(get_device("npu"))
    (tmp_path / "torch_npu.py").unlink()
    assert "libhccl.so" in probes.device_problem(get_device("npu"))


def test_finding_a_package_proves_nothing(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_neuronx", types.ModuleType("torch_neuronx"))  # as the older XLA releases
    assert probes.device_problem(get_device("neuron")) == "torch has no neuron back end"
    assert "native `neuron` device" in probes.library_problem("torch_neuronx")


def test_a_device_that_claims_to_be_available_must_run_an_op(monkeypatch):
    monkeypatch.setattr(torch, "npu", types.SimpleNamespace(is_available=lambda: True), raising=False)
    assert "RuntimeError" in probes.device_problem(get_device("npu"))
    assert get_device("auto").name != "npu"


@on("neuron", "npu", "mychip")
def test_auto_prefers_a_device_to_the_cpu_and_the_housekeeping_works(device):
    name = device.device.type
    assert get_device("auto").priority >= get_device(name).priority > get_device("cpu").priority
    assert device_count(name) == 1
    with pytest.raises(OptionError, match=f"Valid choices: {name}:0"):
        resolve_device(f"{name}:1")
    with device.watch():
        devices.synchronize(name)
    assert [event.what for event in device.syncs] == ["wait"]
    devices.empty_cache(name)
    devices.reset_peak_memory(name)
    assert dataclasses.astuple(devices.memory(name)) == (None,) * 4
    as_on_neuron = {"memory_allocated": lambda: 5, "max_memory_allocated": lambda: 7}
    with mock.patch.multiple(getattr(torch, name), create=True, **as_on_neuron):
        assert dataclasses.astuple(devices.memory(f"{name}:0")) == (5, 7, None, None)

    devices.manual_seed(3, name)
    noise = randn_tensor((2, 3), device=name, dtype=torch.float64)
    assert noise.device.type == name and noise.dtype is torch.float32
    assert torch.equal(noise.cpu(), torch.randn(2, 3, generator=torch.manual_seed(3), dtype=torch.float64).float())


def test_housekeeping_on_the_cpu():
    for call in (devices.synchronize, devices.empty_cache, devices.reset_peak_memory):
        call("cpu")
    figures = devices.memory("cpu")
    assert device_count("cpu") == 1 and 0 < figures.allocated < figures.total and figures.free < figures.total


def test_a_list_of_generators_draws_one_item_each():
    noise = randn_tensor((2, 3), [torch.Generator().manual_seed(seed) for seed in (1, 2)])
    assert torch.equal(noise[1:], torch.randn(1, 3, generator=torch.Generator().manual_seed(2)))
