"""A run as text: the table in docs/benchmarks.md, the README's shorter one, and a line for the terminal."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import chart
from benchmarks.markdown import rewrite_section, table
from benchmarks.rounds import EAGER, OURS, Estimate, speed_ups
from benchmarks.rows import ROWS, Row

ROOT = Path(__file__).parents[1]
_NAMED_VERSIONS = ("torch", "transformers", "diffusers", "openvino", "llama-cpp-python")
_CPUS = {("23", "1"): "Zen 1", ("25", "1"): "Zen 3", ("25", "17"): "Zen 4", ("26", "2"): "Zen 5"}  # family and model
# How each of a row's other figures reads.
_NOTES: dict[str, Callable[[Any], str]] = {
    "outside_ms": "{:.2f} ms/token outside kernels".format,
    "added_ms": lambda rounds: f"{Estimate.of(rounds).text()} ms/token over greedy",
    "has_stock_tokens": lambda same: "stock's tokens" if same else "**not stock's tokens**",
    "tokens_per_second": "{:.0f} tokens/s".format,
    "int8_share": "Matmuls at {:.0%} of peak".format,
    "fixed_ms": lambda rounds: f"Fixed cost {statistics.median(rounds):.3f} ms",
    "lead_kept": lambda rounds: f"Keeps {Estimate.of(rounds).text('.0%')} of its lead",
    "later_runs": lambda rounds: f"Later runs {Estimate.of(rounds).text()}",
}


def _title(row: Row) -> str:
    return f"{row.title} ({row.weights})" if row.weights else row.title


def _cells(found: dict[str, Any]) -> list[str]:
    """Our time, times eager, our speed over each peer, and the notes. Eager has an interval where it is the peer."""
    over, seconds = speed_ups(found["seconds"]), statistics.median(found["seconds"][OURS])
    peers = "; ".join(f"{who} {each.text()}" for who, each in over.items() if who != EAGER)
    eager = "" if EAGER not in over else f"{over[EAGER].median:.2f}" if peers else over[EAGER].text()
    notes = "; ".join(note(found[name]) for name, note in _NOTES.items() if name in found)
    return [f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms", eager, peers, notes]


def one_line(found: dict[str, Any]) -> str:
    seconds, eager, peers, notes = _cells(found)
    return "; ".join(filter(None, [seconds, eager and f"times eager {eager}", peers and f"over {peers}", notes]))


def _headline(row: Row, eager: str, peers: str, notes: str) -> list[str]:
    return [_title(row), f"{eager}. {notes}" if notes and not peers else eager, peers]


def _where(run: dict[str, Any]) -> str:
    machine = run["machine"]
    generation = _CPUS.get((machine["family"], machine["model"]), f"family {machine['family']}/{machine['model']}")
    cpu = f"{machine['cpu']} ({generation}, {machine['torch_uses']})"
    return f"{machine['threads']} threads of {cpu}, at commit {run['commit']}"


def write(run: dict[str, Any]) -> Path:
    cells = {name: _cells(found) for name, found in run["rows"].items()}
    lines = [[_title(row), *cells.get(name, ["not run", "", "", ""])] for name, row in ROWS.items()]
    versions = ", ".join(f"{name} {run['versions'][name]}" for name in _NAMED_VERSIONS if name in run["versions"])
    parts = [
        f"On {_where(run)}, with {versions}. The [JSON](../benchmarks/results.json) has every round and error.",
        table(["Row", "Time", "Times eager", "Times the peer", "Also"], lines),
        "![The table's ratios](benchmarks.png)",
    ]
    rewrite_section(page := ROOT / "docs/benchmarks.md", "results", "\n\n".join(parts))
    measured = {_title(row): run["rows"][name]["seconds"] for name, row in ROWS.items() if name in cells}
    chart.draw(measured, _where(run), page.with_suffix(".png"))

    short = [_headline(row, *cells[name][1:]) for name, row in ROWS.items() if row.is_headline and name in cells]
    headline = table(["Workload", "Times eager", "Times the peer"], short)
    rewrite_section(ROOT / "README.md", "headline", f"On {_where(run)}:\n\n{headline}")
    return page
