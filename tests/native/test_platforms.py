"""Threads without a compiler's OpenMP, machines with fewer cores than threads, and the compiler of the `cc` extra."""

import ctypes
import os
import shlex
import sys

import pytest
from transformers import LlamaConfig, LlamaModel

from accelshim import accel_report, enable_accel
from accelshim.compiler.targets.native import NativeTarget, describe, platforms
from accelshim.compiler.targets.native.building import libraries
from accelshim.compiler.targets.native.building.toolchain import find_toolchain, zig_command
from accelshim.compiler.targets.native.declarations import SOURCES
from tests.native.harness import check, context, sample, threads

ROLL_CALL = """#include "team/team.h"
int64_t seen[64];
void roll_call(const as_team *team, const void *args) { seen[team->id] = team->size; as_barrier(team); }
const as_plan_step STEP = {roll_call, 0, 0};
as_plan plan = {&STEP, 0, 0, 1};
"""
needs_zig = pytest.mark.skipif(not zig_command(platforms.zig_target()), reason="it needs the cc extra")


def team():
    """What each thread of a native call takes for the size of its team."""
    sources = {"run.c": (SOURCES / "team/run.c").read_text(), "roll_call.c": ROLL_CALL}
    library = libraries.open_library(find_toolchain().build(sources))
    seen = (ctypes.c_int64 * 64).in_dll(library, "seen")
    seen[:] = [0] * 64
    assert library.as_run(library.plan, None, ctypes.c_int64(0), ctypes.c_int64(platforms.team_size()), None) == 0
    return [size for size in seen if size]


def test_a_compiler_that_rejects_openmp_gives_all_of_torchs_threads(tmp_path, monkeypatch):
    apple = tmp_path / "cc"
    refusal = 'case "$*" in *-fopenmp*) exit 1;; esac'
    apple.write_text(f'#!/bin/sh\n{refusal}\nexec {shlex.join(find_toolchain().command)} "$@"\n')
    apple.chmod(0o755)
    monkeypatch.setenv("CC", str(apple))
    for count in (2, 7):
        with threads(count):
            assert team() == [count] * count
            assert describe()["threads"].startswith(f"{count}, ")


@pytest.mark.parametrize(
    ("name", "value", "size", "said"),
    [("cores", 3, 3, "3 of torch's 32 threads"), ("thread_pool", None, 1, "no OpenMP pool")],
)
def test_a_smaller_team_than_torchs_is_explained(name, value, size, said, monkeypatch):
    with threads(32), monkeypatch.context() as patch:
        patch.setattr(platforms, name, lambda: value)
        patch.setattr(libraries, "_opened", {})
        assert team() == [size] * size
        assert said in describe()["threads"]
        config = LlamaConfig(
            vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
        )
        assert said in str(accel_report(enable_accel(LlamaModel(config))).to_dict()["notes"])


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, sys.maxsize),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("4:cpu,cpuacct:/docker/x", {"cpu,cpuacct/cpu.cfs_quota_us": "5", "cpu,cpuacct/cpu.cfs_period_us": "10"}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, sys.maxsize),
    ],
)
def test_a_containers_quota_is_read(tmp_path, groups, files, cores):
    texts = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert platforms.cpu_quota(tmp_path) == cores


def test_the_advice_about_a_missing_compiler_names_the_extra(monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert 'pip install ".[cc]"' in NativeTarget().unavailable(context())


@needs_zig
def test_the_extra_serves_where_the_systems_compiler_is_missing_or_broken(tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    zig = zig_command(platforms.zig_target())
    assert find_toolchain().command != zig
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("HOME", os.devnull)
    assert find_toolchain().command == zig
    (tmp_path / "gcc").write_text("#!/bin/sh\nexit 1\n")  # as on a Mac without the command line tools
    (tmp_path / "gcc").chmod(0o755)
    assert find_toolchain().command == zig
    check(lambda b, x: b.unary("sin", b.matmul(x, x)), sample(70, 70))
    with threads(2):
        assert team() == [2, 2]
