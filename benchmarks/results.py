"""The one saved run: its commit, its machine, the versions that it ran on, and each row's rounds."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import platform
import re
import statistics
import subprocess
from pathlib import Path
from typing import Any

import torch

from benchmarks import llama_server_peer
from benchmarks.settings import Settings

PATH = Path(__file__).with_name("results.json")
Run = dict[str, Any]

_PACKAGES = ("torch", "transformers", "diffusers", "openvino", "openvino-genai", "nncf", "llama-cpp-python")
_NOTABLE = ("avx", "amx", "neon", "sve", "dot", "bf16", "i8mm", "sme")


def begun(settings: Settings) -> Run:
    return {"commit": _commit(), "machine": _machine(), "versions": _versions(settings), "rows": {}}


def resumed(settings: Settings) -> Run:
    saved, now = load(), begun(settings)
    if changed := [part for part in now if part != "rows" and saved[part] != now[part]]:
        raise SystemExit(f"The saved run differs in its {' and '.join(changed)}. Run it all again.")
    return saved


def load() -> Run:
    return json.loads(PATH.read_text(encoding="utf-8"))


def save(run: Run) -> None:
    PATH.write_text(json.dumps(run, indent=1) + "\n", encoding="utf-8")


def summary(found: Any) -> Any:
    """A row's figures, short enough to print: each list of rounds is its median."""
    if isinstance(found, dict):
        return {name: summary(each) for name, each in found.items()}
    if isinstance(found, list):
        found = statistics.median(each for each in found if each is not None)
    return float(f"{found:.3g}") if isinstance(found, float) else found


def _commit() -> str:
    def git(*words: str) -> str:
        return subprocess.run(["git", *words], cwd=Path(__file__).parents[1], capture_output=True, text=True).stdout

    with contextlib.suppress(FileNotFoundError):
        if commit := git("rev-parse", "--short", "HEAD").strip():
            return commit + "-dirty" * bool(git("status", "--porcelain", "src", "benchmarks/*.py"))
    return "unknown"


def _machine() -> dict[str, Any]:
    """Virtual machines often give every generation of a CPU one name, so the name alone is not enough."""
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)", info.read_text() if info.exists() else "", re.MULTILINE))
    present = torch.cpu.get_capabilities()
    return {
        "cpu": fields.get("model name") or present.get("cpu_name") or platform.machine(),
        "family": fields.get("cpu family") or fields.get("CPU implementer"),
        "model": fields.get("model") or fields.get("CPU part"),
        "extensions": sorted(name for name, has in present.items() if has is True and name.startswith(_NOTABLE)),
        "torch_uses": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
    }


def _versions(settings: Settings) -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    if settings.llama_cpp and not llama_server_peer.missing(settings.llama_cpp):
        versions["llama-server"] = llama_server_peer.version(settings.llama_cpp)
    return versions
