import concurrent.futures
import json
import threading

import torch
import torch.nn.functional as F

from accelshim import enable_accel
from accelshim.debug import profile
from accelshim.dispatch import observe
from tests.passes.models import Stack, rows


def test_every_call_of_every_thread_is_in_the_table_and_the_trace(tmp_path):
    model, barrier = enable_accel(Stack(F.gelu, F.gelu), strict=True), threading.Barrier(4)
    expected = model(rows())

    def work(_):
        barrier.wait()
        return all(torch.equal(model(rows()), expected) for _ in range(25))

    with profile() as times, concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
    model(rows())
    assert {where: len(calls) for where, calls in times.seconds.items()} == {f"Stack.blocks.{i}": 100 for i in (0, 1)}
    assert [line.split()[1] for line in str(times).splitlines()[:3]] == ["calls", "100", "100"]

    times.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (len(events), len({event["tid"] for event in events})) == (200, 4)
    assert all(event["ph"] == "X" and event["ts"] >= 0 and event["dur"] > 0 for event in events)


def test_profiles_nest_and_leave_nothing_behind(monkeypatch):
    model = enable_accel(Stack())
    with profile() as outer:
        model(rows())
        with profile() as inner:
            model(rows())
    assert [len(times.seconds["Stack.blocks.0"]) for times in (outer, inner)] == [2, 1]
    monkeypatch.delattr(observe, "run_observed")
    torch.testing.assert_close(model(rows()), Stack()(rows()))


def test_an_empty_profile_says_so():
    with profile() as times:
        Stack()(rows())
    assert "No compiled region ran" in str(times)
