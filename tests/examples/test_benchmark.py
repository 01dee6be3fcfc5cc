"""The benchmark's runner and its page, on made-up times."""

import json
import shutil
import sys

import pytest

from benchmarks import __main__ as runner
from benchmarks import against, busy, markdown, openvino_peer, page, results, rows, serving_load, workloads
from benchmarks.rounds import Estimate, in_turns, ratios
from benchmarks.settings import Settings

SECONDS = {"eager": [None, 3, None, None, 3, None], "peer": [1.1, 1.2, 1.2, 1.2, 1.3, 1.4], "accelshim": [1] * 6}
PAGES = ("README.md", "docs/benchmarks.md")


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    (tmp_path / "docs").mkdir()
    shutil.copy(page.ROOT / "docs/benchmarks.md", tmp_path / "docs")
    (tmp_path / "README.md").write_text("Before\n<!-- headline -->\nold\n<!-- /headline -->\nAfter\n")
    monkeypatch.setattr(page, "ROOT", tmp_path)
    monkeypatch.setattr(results, "PATH", tmp_path / "results.json")
    monkeypatch.setattr(page.chart, "draw", lambda *arguments: None)
    return tmp_path


@pytest.fixture
def bench(checkout, monkeypatch):
    def run(*words, measure=lambda row: {"seconds": SECONDS}):
        monkeypatch.setattr(runner, "in_fresh_process", lambda call, *arguments: measure(call.__self__))
        monkeypatch.setattr(sys, "argv", ["benchmarks", *words])
        return runner.main()

    return run


def texts(folder):
    return [(folder / name).read_text(encoding="utf-8") for name in PAGES]


def test_a_full_run_writes_both_pages_and_the_json_writes_them_again(bench, checkout):
    assert bench() == 0
    readme, manual = written = texts(checkout)
    assert "| PixArt (random weights, reduced depth) | 1 s | 3.00 | peer 1.20 (1.10-1.40) |  |" in manual
    assert "| ResNet-50 | 3.00 | peer 1.20 (1.10-1.40) |" in readme
    assert readme.startswith("Before\n") and readme.endswith("After\n") and "\nold\n" not in readme
    markdown.rewrite_section(checkout / PAGES[1], "results", "")
    assert bench("--page", measure=None) == 0 and texts(checkout) == written


def test_named_rows_only_print(bench, checkout, capsys):
    before = texts(checkout)
    assert bench("ddpm", "sd3") == 0
    assert capsys.readouterr().out.count("over peer 1.20 (1.10-1.40)") == 2
    assert texts(checkout) == before and not results.PATH.exists()


def test_a_failed_row_costs_no_other_and_is_resumed_at_the_same_commit(bench, checkout, monkeypatch):
    before, measured = texts(checkout), []
    assert bench(measure=lambda row: 1 / 0 if row.subject == "flux2" else {"seconds": SECONDS}) == 1
    assert set(rows.ROWS) - set(results.load()["rows"]) == {"flux2"} and texts(checkout) == before
    assert bench("--resume", measure=lambda row: measured.append(row.subject) or {"seconds": SECONDS}) == 0
    assert measured == ["flux2"]
    monkeypatch.setattr(results, "_commit", lambda: "another")
    with pytest.raises(SystemExit, match="differs in its commit"):
        bench("--resume")


@pytest.mark.parametrize("words", ["nothing", "--rounds 0", "--page", "ddpm --resume", "--against nowhere"])
def test_bad_arguments(bench, words):
    with pytest.raises(SystemExit, match="2"):
        bench(*words.split())


def test_the_pages_show_the_saved_run(request):
    if not results.PATH.exists():
        pytest.skip("no run is saved")
    run, committed = json.loads(results.PATH.read_text(encoding="utf-8")), texts(page.ROOT)
    checkout = request.getfixturevalue("checkout")
    (checkout / PAGES[0]).write_text(committed[0], encoding="utf-8")
    page.write(run)
    assert texts(checkout) == committed


def test_the_chart_takes_rows_without_eager_or_a_peer(tmp_path):
    without = {who: {name: each for name, each in SECONDS.items() if name != who} for who in ("eager", "peer")}
    page.chart.draw(without, "a machine", tmp_path / "chart.png")
    assert (tmp_path / "chart.png").stat().st_size


def test_a_slow_contender_is_compared_in_the_rounds_that_it_ran(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    clock = iter(range(1, 99))
    seconds = in_turns(dict.fromkeys(["slow", "a", "b"], clock.__next__), 3, {"slow": 1})
    assert seconds == {"slow": [None, 5, None], "a": [1, 3, 6], "b": [2, 4, 7]}
    assert ratios(seconds["slow"], seconds["b"]) == [1.25]


@pytest.mark.parametrize(("count", "text"), [(1, "1 [1-1]"), (5, "3 [1-5]"), (9, "5 (2-8)"), (21, "11 (6-16)")])
def test_the_interval_is_the_sign_tests(count, text):
    assert Estimate.of(range(count, 0, -1)).text(".0f") == text


def test_a_page_without_its_marks_is_left_alone(tmp_path):
    (path := tmp_path / "page.md").write_text("<!-- /a -->\n<!-- a -->\n")
    with pytest.raises(ValueError, match="no section"):
        markdown.rewrite_section(path, "a", "new")
    assert path.read_text() == "<!-- /a -->\n<!-- a -->\n"


def test_a_step_is_measured_without_its_peer(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(openvino_peer, "missing", lambda int8: "run pip install openvino")
    found = rows.named("smoke").call("measure", Settings(tmp_path, tmp_path), 1)
    assert list(found["seconds"]) == ["eager", "accelshim"] and found["errors"]["accelshim"] < 1e-4
    assert "Leaving out OpenVINO: run pip install openvino." in capsys.readouterr().out


def test_a_conversion_is_keyed_by_the_model_and_its_inputs(monkeypatch):
    cases = [workloads.smoke() for _ in range(4)]
    monkeypatch.setattr("importlib.metadata.version", str)
    cases[2].model.proj_out.weight.data += 1
    cases[3].inputs["timestep"] += 1
    keys = [openvino_peer._key(case, int8=False, any_size=False) for case in cases]
    assert keys[0] == keys[1] and len(set(keys)) == 3


def test_the_busy_processes_end_after_an_error():
    with pytest.raises(KeyError), busy.busy_processes(1) as processes:
        assert processes[0].poll() is None
        raise KeyError
    assert processes[0].poll() is not None


def test_the_load_of_many_requests():
    load = serving_load.FULL
    assert (len(load.lengths), min(load.lengths), max(load.lengths), sum(load.lengths)) == (16, 30, 400, 2895)
    assert load.arrivals(2, seed=0) == load.arrivals(2, seed=0) and load.arrivals(2, seed=1)[-1] == 30


def test_a_checkout_that_fails_stops_a_comparison(tmp_path):
    (tmp_path / "src/accelshim").mkdir(parents=True)
    (tmp_path / "src/accelshim/__init__.py").write_text("raise SystemExit(7)")
    with pytest.raises(RuntimeError, match="ended with status 7"), against.stepper(tmp_path, "smoke", *[tmp_path] * 2):
        pass
