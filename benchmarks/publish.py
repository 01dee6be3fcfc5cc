"""The tables and the charts that the denoiser benchmark's results make."""

from __future__ import annotations

import math
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import record
from benchmarks.record import Row, table
from benchmarks.workloads import GOALS, WORKLOADS

LABELS = {
    "inductor": "Inductor",
    "inductor-frozen": "Inductor, frozen",
    "openvino": "OpenVINO",
    "accelshim": "accelshim",
}
_COLOURS = {"inductor": "#c9ccd1", "inductor-frozen": "#9aa0a8", "openvino": "#5f6670", "accelshim": "#0a6fd1"}


def one_line(row: dict[str, Any]) -> str:
    found = row.get("contenders", {})
    return ", ".join(f"{name} {_speed_up(row, name)}" for name in found if name != "eager") or "starts measured"


def write(folder: Path) -> Path:
    """Rewrite the page's sections from every machine's results in `folder`."""
    rows = record.rows_of(folder, "denoisers", WORKLOADS)
    timed = [entry for entry in rows if "gflop" in entry[2]]
    sections = {"steps": _steps(timed), "errors": _errors(timed), "kernel-time": _kernels(timed)}
    return record.rewrite_page(folder, sections | {"starts": _starts(rows), "growth": _growth(rows)})


def _speed_up(row: dict[str, Any], name: str) -> str:
    found = row["contenders"].get(name, {})
    if "speed_ups" not in found:
        return "failed" if "failed" in found else "not run"
    earlier = " †" if found["run"] != row["contenders"]["eager"]["run"] else ""
    return spread_of(found["speed_ups"]) + earlier


def spread_of(ratios: list[float], digits: int = 2) -> str:
    return f"{median(ratios):.{digits}f}x ({min(ratios):.{digits}f}-{max(ratios):.{digits}f})"


def _steps(rows: list[Row]) -> str:
    lines, notes = [], []
    for machine, name, row in rows:
        found, about = row["contenders"], f"- {machine}, {name}:"
        eager = f"{median(found['eager']['seconds']):.2f} s"
        lines.append([machine, name, f"{row['gflop']:.0f}", eager, *(_speed_up(row, peer) for peer in LABELS)])
        notes += [f"{about} {LABELS[peer]} failed with `{f['failed']}`" for peer, f in found.items() if "failed" in f]
        if median(found.get("accelshim", {}).get("speed_ups", [1])) < 1:
            notes.append(f"{about} **accelshim is slower than eager.**")
        if "eager-half" in found:
            notes.append(f"{about} eager in that dtype ran at {_speed_up(row, 'eager-half')}.")
    if any("†" in cell for line in lines for cell in line):
        notes.append("- † From an earlier run, as a ratio to the eager of that run.")
    return "\n".join([table(["Machine", "Row", "GFLOP", "Eager", *LABELS.values()], lines), "", *notes]).strip()


def _errors(rows: list[Row]) -> str:
    labels = {"eager-half": "Eager, half precision", **LABELS}
    lines = []
    for machine, name, row in rows:
        errors = (row["contenders"].get(peer, {}).get("error") for peer in labels)
        lines.append([machine, name, *("" if error is None else f"{error:.1e}" for error in errors)])
    return table(["Machine", "Row", *labels.values()], lines)


def _kernels(rows: list[Row]) -> str:
    lines = []
    for machine, name, row in rows:
        if "seconds" not in (ours := row["contenders"].get("accelshim", {})):
            continue
        kinds = sorted(row["kernel_seconds"].items(), key=lambda item: -item[1])
        total = sum(seconds for _, seconds in kinds)
        shares = ", ".join(f"{kind} {seconds / total:.0%}" for kind, seconds in kinds if seconds >= 0.005 * total)
        compiled = f"{row['compiled_share']:.1%}"
        rate, peak = row["gflop"] / median(ours["seconds"]), row["fma_peak_gflops"]
        matmul = row["kernel_gflop"].get("matmul", 0) / row["kernel_seconds"].get("matmul", math.inf)
        rates = [f"{gflops:.0f} ({gflops / peak:.0%})" if gflops else "" for gflops in (rate, matmul)]
        lines.append([machine, name, f"{peak:.0f}", f"{row['read_gb_per_s']:.0f}", *rates, compiled, shares])
    header = ["Machine", "Row", "FMA peak", "Read, GB/s", "Whole step", "Matmuls", "Compiled", "Time by kind of kernel"]
    return table(header, lines)


def _peak(row: dict[str, Any], name: str) -> float:
    """In MB, or 0 if it was not measured."""
    return max((state["peak_mb"] or 0 for state in row.get("starts", {}).get(name, {}).values()), default=0)


def _starts(rows: list[Row]) -> str:
    lines = []
    for machine, name, row in rows:
        eager_peak = _peak(row, "eager")
        for peer, label in LABELS.items():
            if states := row["starts"].get(peer):
                extra = [f"{s['first_seconds'] - s['later_seconds']:.1f} s" for s in states.values()]
                peak = _peak(row, peer)
                ratio = f"{peak / eager_peak:.2f}x" if peak and eager_peak else ""
                lines.append([machine, name, label, *extra, f"{peak:.0f} MB" if peak else "", ratio])
    return table(["Machine", "Row", "Compiler", "Cold start", "Warm start", "Peak memory", "Times eager's"], lines)


def _growth(rows: list[Row]) -> str:
    peaks = {(machine, name): _peak(row, "accelshim") for machine, name, row in rows}
    lines = []
    for machine, name, row in rows:
        if growth := row.get("growth"):
            large, small = peaks[machine, name], peaks.get((machine, growth["of"]))
            memory = f"{large / small:.1f}x" if large and small else ""
            lines.append([machine, name, f"{growth['arithmetic']:.1f}x", spread_of(growth["time"], digits=1), memory])
    return table(["Machine", "Row", "Arithmetic", "Time", "Peak memory"], lines)


def chart(results: dict[str, Any], path: Path) -> None:
    """One machine's goal rows, or whichever rows it has."""
    from matplotlib.figure import Figure

    measured = results.get("denoisers", {}).get("rows", {})
    timed = {name: measured[name] for name in WORKLOADS if "gflop" in measured.get(name, {})}
    if not (rows := {name: row for name, row in timed.items() if name in GOALS} or timed):
        return
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes = figure.subplots()
    for slot, (peer, label) in enumerate(LABELS.items()):
        found = {x: row["contenders"].get(peer, {}).get("speed_ups") for x, row in enumerate(rows.values())}
        if ratios := {x + (slot - 1.5) * 0.21: values for x, values in found.items() if values}:
            spread = [[abs(end(values) - median(values)) for values in ratios.values()] for end in (min, max)]
            heights = [median(values) for values in ratios.values()]
            bars = axes.bar(
                list(ratios), heights, 0.19, yerr=spread, label=label, color=_COLOURS[peer], error_kw={"lw": 0.7}
            )
            axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=1)
    axes.axhline(1, color="black", linewidth=0.7, linestyle="--", zorder=0)
    axes.set_xticks(range(len(rows)), list(rows))
    axes.set_ylabel("times fp32 eager (higher is faster)")
    title = f"One denoiser step on {results['label']}, {results['machine']['threads']} threads"
    axes.set_title(title, loc="left", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(LABELS), frameon=False)
    figure.savefig(path, dpi=130)
