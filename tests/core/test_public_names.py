"""The names that the docs and the examples show. To remove one takes an upgrade step in CHANGELOG.md."""

import contextlib
import inspect
import pkgutil
import re
import runpy
import sys
import tomllib
from pathlib import Path

import pytest

import accelshim
from accelshim.base.options import Options
from accelshim.cli import main
from accelshim.compiler import targets
from accelshim.devices import attention
from accelshim.testing.pipelines import NAMES as TINY
from accelshim.testing.pipelines import tiny_pipeline
from accelshim.testing.stand_ins import PACKAGES

ROOT = Path(__file__).parents[2]
ERRORS = "AccelError AccelWarning StrictError"
NAMES = {
    "accelshim": f"""enable_accel disable_accel accel_report warmup export boundary Device register_device get_device
        device_count synchronize randn_tensor debug devices testing {ERRORS}""",
    "accelshim.devices": """Device get_device register_device device_count synchronize manual_seed empty_cache memory
        reset_peak_memory randn_tensor register_attention""",
    "accelshim.debug": "AccuracyError check_accuracy profile",
    "accelshim.testing": "emulate Emulation Emulation.watch Event Refused",
    "accelshim.testing.pipelines": "NAMES tiny_inputs tiny_pipeline",
    "accelshim.testing.stand_ins": "stand_in",
    "accelshim.compiler.targets.base": "Context Delegate Executable Target",
    "accelshim.compiler.targets.torch_ops": "run_op",
    "accelshim.compiler.program": "Program Op Value",
    "accelshim.compiler.program.composites": "expand",
    "accelshim.compiler.program.serialize": "dumps loads",
    "accelshim.compiler.program.ops": "__doc__",
    "accelshim.compiler.lowering.registry": "rule Context Decline",
}
PARAMETERS = {
    "accelshim:enable_accel": "obj device",
    "accelshim:warmup": "forbid_compile",
    "accelshim:boundary": "like mutates",
    "accelshim:register_device": "replace",
    "accelshim:randn_tensor": "shape generator device dtype host_rng",
    "accelshim:Device": """name float64 complex int64 rng host_timesteps static_shapes chunk_as_slices training priority
        flash_attention_multiple process_group default_target package probe_with_op cache_variable""",
    "accelshim.devices:manual_seed": "seed device",
    "accelshim.devices:register_attention": "priority devices probe bool_masks_only",
    "accelshim.debug:check_accuracy": "folder tolerance",
    "accelshim.testing:Event": "what op where",
    "accelshim.testing:Emulation.watch": "refuse forget_shapes",
    "accelshim.testing.pipelines:tiny_pipeline": "seed",
    "accelshim.compiler.targets.base:Context": "device place options",
    "accelshim.compiler.targets.base:Executable": "run",
    "accelshim.compiler.targets.base:Target.fingerprint": "context",
    "accelshim.compiler.targets.base:Target.unavailable": "context",
    "accelshim.compiler.targets.base:Target.build": "program context",
    "accelshim.compiler.targets.base:Target.load": "binary program context",
    "accelshim.compiler.targets.base:Delegate.compile": "graph inputs context",
    "accelshim.base.options:Options": """compile target strict cache_dir verify attention host_rng text_encoders package
        batch_buckets sequence_buckets disable passes_before passes_after decompositions leave_on_aten dump_dir""",
}
SWITCHES = """repairs split_as_slices complex_as_real narrow_float64 narrow_int64 fusions rms_norm rope
    gelu attention native_loop_fusion native_epilogues native_siblings native_conv_input
    native_in_place native_autotune warm_start"""
REPORT_KEYS = """device target adapters skipped_adapters model_calls compiled_calls eager_calls traces builds cache_hits
    compile_seconds fusions library_kernels compiled_share fallbacks notes"""
ADAPTERS = """host_rng host_timesteps begin_index float64 complex int64 attention host_text_encoders vendor_cache
    no_auto_compile compile"""
CALL = "prompt negative-prompt image mask steps size width height seed set dtype device target attention"
EXAMPLE = "model tiny prompt device dtype steps size seed out"
FLAGS = {
    "run": f"{CALL} strict out prompts fps package no-compile quiet",
    "bench": f"{CALL} strict rounds no-inductor",
    "check": f"{CALL} emulate stand-ins no-compile",
    "export": f"{CALL} strict out sizes prompt-lengths max-new-tokens",
    "exec": "target attention precision strict no-compile cache-dir package report",
    "serve": "target attention precision strict no-compile cache-dir package report warmup-size",
    "cache": "cache-dir",
    "doctor": "help",
    "examples/sdxl.py": EXAMPLE,
    "examples/pixart.py": EXAMPLE,
    "examples/flux2.py": EXAMPLE,
    "examples/context_parallel.py": "tiny",
    "examples/demo.py": "tiny device steps batch seed out",
    "examples/generate.py": "model device dtype tokens",
    "benchmarks/__main__.py": "rounds resume page against cache files llama-cpp exporter prepare",
    "benchmarks/native_kernels.py": "rounds",
}


def missing(words, found):
    return set(words.split()) - set(found)


@pytest.mark.parametrize("module", NAMES)
def test_names(module):
    assert [pkgutil.resolve_name(f"{module}:{name}") for name in NAMES[module].split()]


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters(name):
    assert not missing(PARAMETERS[name], inspect.signature(pkgutil.resolve_name(name)).parameters)


def test_switches_report_keys_and_adapters():
    pipe = accelshim.enable_accel(tiny_pipeline("ddpm"), disable=SWITCHES.split(), target="native")
    report = accelshim.accel_report(pipe).to_dict()
    assert not missing(REPORT_KEYS, report)
    assert not missing(ADAPTERS, [*report["adapters"], *report["skipped_adapters"]])


def test_choices():
    assert not missing("native torch stablehlo inductor neuron mindie torchair npu_inductor", targets.names())
    assert not missing("mindie torch_npu sdpa math", attention.registered())
    assert not missing("torch_neuronx mindiesd torch_npu", PACKAGES)
    assert not missing("sdxl sdxl-img2img sdxl-inpaint pixart-alpha pixart-sigma flux flux2-klein", TINY)
    assert not missing("qwen-image sd3 wan sana ddpm", TINY)


def test_environment_variables(monkeypatch, tmp_path):
    given = {"TARGET": "torch", "DISABLE_COMPILE": "on", "VERIFY": "1", "CACHE_DIR": tmp_path, "CACHE_LIMIT_MB": 7}
    for name, value in given.items():
        monkeypatch.setenv(f"ACCELSHIM_{name}", str(value))
    found = Options.parse({})
    assert (found.target, found.compile, found.verify, Path(found.cache_dir)) == ("torch", False, True, tmp_path)
    assert pkgutil.resolve_name("accelshim.store.cache:Cache")().limit == 7 << 20


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [command, "--help"])
    with contextlib.suppress(SystemExit):
        runpy.run_path(str(ROOT / command), run_name="__main__") if "/" in command else main([command, "--help"])
    assert not missing(FLAGS[command], re.findall(r"--([\w-]+)", capsys.readouterr().out))


def test_entry_points_and_make_targets():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for place in (project["scripts"], project["entry-points"]["torch_dynamo_backends"]):
        assert callable(pkgutil.resolve_name(place["accelshim"]))
    assert not missing("xla bench dev", project["optional-dependencies"])
    rules = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert not missing("help demo test lint sanitize patches-check bench", rules)
