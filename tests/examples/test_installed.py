"""The package as a user gets it: installed outside the checkout, beside this environment's torch."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.cli.support import levels_apart, python, stock

ROOT = Path(__file__).parents[2]
PIP_INSTALL = ["-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--target"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new repository of the working tree, so that nothing is built inside the checkout."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "Snapshot"]):
        subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)
    return folder


def wheel(repository, folder):
    python("-m", "build", "--no-isolation", "--outdir", folder / "dist", repository, cwd=folder)  # by way of the sdist
    return next(folder.glob("dist/*.whl"))


def git_url(repository, folder):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_runs_a_pipeline_on_native(repository, tmp_path, source):
    site = tmp_path / "site packages"
    python(*PIP_INSTALL, site, source(repository, tmp_path), cwd=tmp_path)
    shipped = {path.relative_to(repository / "src") for path in (repository / "src/accelshim").rglob("*.*")}
    assert {path for path in shipped if not (site / path).exists()} == set()

    outside = {
        "cwd": tmp_path,
        "PYTHONPATH": str(site),
        "ACCELSHIM_CACHE_DIR": str(repository.parent / "installed-cache"),
    }
    assert python("-c", "import accelshim; print(accelshim.__file__)", **outside).startswith(str(site))
    out = python(site / "bin/accelshim", "run", "tiny:pixart-sigma", "--target", "native", "--strict", **outside)
    assert "native" in out
    assert levels_apart(tmp_path / "out.png", stock("pixart-sigma")) <= 1
