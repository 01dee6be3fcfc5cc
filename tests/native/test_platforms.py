"""Threads without a compiler's OpenMP, and machines with fewer cores than threads."""

import ctypes
import sys

import pytest
from transformers import LlamaConfig, LlamaModel

from accelshim import accel_report, enable_accel
from accelshim.compiler.targets.native import describe, platforms
from accelshim.compiler.targets.native.declarations import SOURCES
from accelshim.compiler.targets.native.library.checkout import local_toolchain
from tests.native.harness import threads

ROLL_CALL = """#include "team/board.h"
int64_t seen[64];
static _Atomic int64_t present;
static void answer(const as_team *team, const void *args, as_task task) {
    seen[team->id] = team->size;
    for (present++; present < task.count;) as_nap(); /* so that each thread takes one task */
}
void roll_call(const as_team *team, const void *args) { present = 0, as_share(team, answer, 0, team->size, 0); }
const as_plan_step STEP = {roll_call, 0, 0};
as_plan plan = {&STEP, 0, 0, 1};
"""


@pytest.fixture(scope="module")
def roll_call(tmp_path_factory):
    sources = {name: (SOURCES / "team" / name).read_text() for name in ("run.c", "board.c")} | {
        "roll_call.c": ROLL_CALL
    }
    local_toolchain().build(sources, [], path := tmp_path_factory.mktemp("roll_call") / "library.so")
    return ctypes.CDLL(str(path))


def team(library):
    """What each thread of a native call takes for the size of its team."""
    library.as_use_pool(ctypes.c_void_p(platforms.thread_pool()))
    seen = (ctypes.c_int64 * 64).in_dll(library, "seen")
    seen[:] = [0] * 64
    assert library.as_run(library.plan, None, ctypes.c_int64(0), ctypes.c_int64(platforms.team_size()), None) == 0
    return [size for size in seen if size]


def test_a_team_has_all_of_torchs_threads(roll_call):
    for count in (2, 7):
        with threads(count):
            assert team(roll_call) == [count] * count
            assert describe()["threads"].startswith(f"{count}, ")


@pytest.mark.parametrize(
    ("name", "value", "size", "said"),
    [("cores", 3, 3, "3 of torch's 32 threads"), ("thread_pool", None, 1, "no OpenMP pool")],
)
def test_a_smaller_team_than_torchs_is_explained(name, value, size, said, roll_call, monkeypatch):
    describe()  # the kernels are given their pool once, when they are loaded
    with threads(32), monkeypatch.context() as patch:
        patch.setattr(platforms, name, lambda: value)
        assert team(roll_call) == [size] * size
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
