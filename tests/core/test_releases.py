"""Beside other releases than the tested ones, and beside only one of the model libraries."""

import dataclasses
import subprocess
import sys
import warnings

import pytest
import torch
import transformers

from accelshim import AccelWarning, StrictError, accel_report, enable_accel
from accelshim._torch_private import capture
from accelshim.adapters import self_check
from accelshim.adapters.base import Adapter
from accelshim.adapters.compat import transformers as compat
from accelshim.api import enable
from accelshim.base import releases
from accelshim.compiler import targets
from accelshim.dispatch.guard_checker import GuardChecker
from tests.generate.models import tiny
from tests.passes.models import Stack, rows

PROMPT = {"input_ids": torch.tensor([[3, 4, 5]]), "max_new_tokens": 3}


@pytest.fixture
def newer(monkeypatch, tmp_path):
    """Makes one installed library count as newer than the tested ones, in a process that has checked nothing."""
    for library in releases.NEWEST_TESTED:  # whatever has come out since
        monkeypatch.setitem(releases.NEWEST_TESTED, library, (10**6, 0))
    enable_accel(Stack())  # the compiler is probed once in a process, and later tests expect that in the shared cache
    monkeypatch.setattr(self_check, "_verdicts", {})
    monkeypatch.setattr(targets, "_warned", set())
    monkeypatch.setenv("ACCELSHIM_CACHE_DIR", str(tmp_path))
    return lambda library: monkeypatch.setitem(releases.NEWEST_TESTED, library, (0, 0))


def compiled_calls(model):
    return accel_report(model).to_dict()["compiled_calls"]


@pytest.mark.parametrize(
    ("version", "is_newer"), [("5.9.0", False), ("5.27.9", False), ("5.28.0.dev0", True), ("6.0.0rc1", True)]
)
def test_which_releases_are_checked(monkeypatch, version, is_newer):
    monkeypatch.setitem(releases.NEWEST_TESTED, "transformers", (5, 27))
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    assert releases.untested("transformers") == [f"transformers {version}"] * is_newer


def test_a_newer_release_that_works_is_checked_once_and_leaves_no_mark(newer, monkeypatch):
    newer("torch")
    model, seed = Stack(), torch.get_rng_state()
    with warnings.catch_warnings(), torch.autocast("cpu"):
        warnings.simplefilter("error", AccelWarning)
        enable_accel(model, target="torch", strict=True)
    assert torch.equal(torch.get_rng_state(), seed)
    torch.testing.assert_close(model(rows()), Stack()(rows()))
    assert compiled_calls(model) == 1

    self_check._verdicts.clear()  # as in the next process
    monkeypatch.setattr(self_check, "_run", None)
    enable_accel(Stack(), target="torch", strict=True)


def test_a_name_that_torch_has_moved_leaves_the_model_stock(newer, monkeypatch):
    newer("torch")
    monkeypatch.setitem(capture.NAMES, "moved", "torch._dynamo:moved")
    with pytest.warns(AccelWarning, match=r"not tested with torch .* no torch._dynamo:moved") as caught:
        models = [enable_accel(Stack()) for _ in range(2)]
    assert len(caught) == 1
    assert torch.equal(models[0](rows()), Stack()(rows())) and compiled_calls(models[0]) == 0
    assert "it runs as stock" in str(accel_report(models[1]))
    with pytest.raises(StrictError, match="its self-check fails"):
        enable_accel(Stack(), strict=True)


def test_guards_that_miss_a_change_fail_the_check(newer, monkeypatch):
    newer("torch")
    collected = GuardChecker.__init__

    def without_dict_guards(checker, guards):
        kept = [guard for guard in guards.guards if "shift" not in str(guard)]
        collected(checker, dataclasses.replace(guards, guards=kept))

    monkeypatch.setattr(GuardChecker, "__init__", without_dict_guards)
    with pytest.warns(AccelWarning, match="relative error"):
        enable_accel(Stack())


def test_only_what_a_newer_transformers_has_broken_runs_as_stock(newer, monkeypatch):
    newer("transformers")
    stock = transformers.GenerationMixin.generate
    monkeypatch.setattr(compat, "call_config", lambda: None)  # as if its parameters had changed
    with pytest.warns(AccelWarning, match="not tested with transformers .* .TypeError"):
        model = enable_accel(tiny("llama"))
    assert transformers.GenerationMixin.generate is stock
    assert torch.equal(model.generate(**PROMPT), tiny("llama").generate(**PROMPT)) and compiled_calls(model) == 0

    encoder = enable_accel(self_check._encoder().eval().requires_grad_(False), target="torch", strict=True)
    encoder(PROMPT["input_ids"])
    assert compiled_calls(encoder) > 0


def test_an_adapter_that_a_newer_release_has_broken_is_left_out(newer, monkeypatch):
    broken = Adapter("broken", lambda subject: None, lambda subject: torch.moved)
    monkeypatch.setattr(enable, "DEVICE_ADAPTERS", [broken])
    with pytest.raises(AttributeError):
        enable_accel(Stack(), compile=False)
    newer("diffusers")
    with pytest.warns(AccelWarning, match="not tested with diffusers .* its broken adapter fails"):
        model = enable_accel(Stack(), compile=False)
    assert "broken" not in accel_report(model).to_dict()["adapters"]


def test_generate_passes_the_check(newer):
    newer("transformers")
    enable_accel(tiny("llama"), strict=True)
    assert list(self_check._verdicts.values()) == [None]


@pytest.mark.parametrize(("probe", "other"), [("_DECODER", "diffusers"), ("_DENOISER", "transformers")])
def test_the_other_library_is_never_imported(probe, other):
    program = f"""
import sys
sys.modules["{other}"] = sys.modules["peft"] = None  # not installed; diffusers would import either if it found it
import torch, accelshim, accelshim.cli
from accelshim.adapters.self_check import {probe} as probe
model = accelshim.enable_accel(probe.make().eval().requires_grad_(False), target="torch", strict=True)
probe.call(model)
assert accelshim.accel_report(model).to_dict()["compiled_calls"] > 0
accelshim.disable_accel(model)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
