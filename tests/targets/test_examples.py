import re
import runpy
import tomllib

import pytest

from accelshim import enable_accel
from accelshim.compiler import targets
from tests.core.twins import ROOT, error, pixart, report, step
from tests.lowering.test_program import example


def test_the_three_targets(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/targets.py"))
    out = capsys.readouterr().out
    assert [float(number) < 1e-5 for number in re.findall(r"from eager by (\S+)", out)] == [True] * 3
    assert "stablehlo.dot_general" in (tmp_path / out.split()[-1]).read_text()


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """examples/target_plugin as pip would leave it."""
    folder = ROOT / "examples/target_plugin"
    ((group, entries),) = tomllib.loads((folder / "pyproject.toml").read_text())["project"]["entry-points"].items()
    (info := tmp_path / "stepwise-0.1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: stepwise\nVersion: 0.1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\nstepwise = {entries['stepwise']}\n")
    for path in (tmp_path, folder):
        monkeypatch.syspath_prepend(path)
    yield
    targets.find.cache_clear()


def test_a_target_added_by_entry_point(plugin, monkeypatch):
    monkeypatch.setenv("ACCELSHIM_TARGET", "stepwise")
    model = enable_accel(pixart(num_layers=1), strict=True)
    assert error(step(model), step(pixart(num_layers=1))) < 1e-4
    assert report(model)["target"] == "stepwise" and report(model)["builds"]


def test_the_manual_shows_a_real_program():
    assert example().text in (ROOT / "docs/compiler/targets.md").read_text()
