"""The page and the chart that the denoiser benchmark's results make."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.workloads import GOALS, WORKLOADS

NAME = "denoiser-speed"
LABELS = {
    "inductor": "Inductor",
    "inductor-frozen": "Inductor, frozen",
    "openvino": "OpenVINO",
    "accelshim": "accelshim",
}
_COLOURS = {"inductor": "#c9ccd1", "inductor-frozen": "#9aa0a8", "openvino": "#5f6670", "accelshim": "#0a6fd1"}
Rows = dict[str, dict[str, Any]]


def one_line(row: dict[str, Any]) -> str:
    found = row.get("contenders", {})
    return ", ".join(f"{name} {_speed_up(row, name)}" for name in found if name != "eager") or "starts measured"


def write(results: dict[str, Any], folder: Path) -> Path:
    rows = {name: results["rows"][name] for name in WORKLOADS if name in results["rows"]}
    timed = {name: row for name, row in rows.items() if "gflop" in row}
    machine = results["machine"]
    versions = ", ".join(f"{package} {version}" for package, version in machine["versions"].items())
    parts = [
        "# Speed of a denoiser step",
        f"`make bench` writes this page from [{NAME}.json]({NAME}.json). The models and inputs are in "
        f"`benchmarks/workloads.py`.\nMachine: {machine['cpu']}, {machine['vectors']}, {machine['threads']} threads; "
        f"{versions}.",
    ]
    if timed:
        _chart({name: row for name, row in timed.items() if name in GOALS} or timed, machine, folder / f"{NAME}.png")
        parts += [f"![Speed-up over eager, by workload]({NAME}.png)", *_steps(timed), *_errors(timed), *_kernels(timed)]
    path = folder / f"{NAME}.md"
    path.write_text("\n\n".join([*parts, *_starts(rows), *_growth(rows)]) + "\n", encoding="utf-8")
    return path


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def _speed_up(row: dict[str, Any], name: str) -> str:
    found = row["contenders"].get(name, {})
    if "speed_ups" not in found:
        return "failed" if "failed" in found else "not run"
    earlier = " †" if found["run"] != row["contenders"]["eager"]["run"] else ""
    return _spread(found["speed_ups"]) + earlier


def _spread(ratios: list[float], digits: int = 2) -> str:
    return f"{median(ratios):.{digits}f}x ({min(ratios):.{digits}f}-{max(ratios):.{digits}f})"


def _steps(rows: Rows) -> list[str]:
    lines, notes = [], []
    for name, row in rows.items():
        found = row["contenders"]
        eager = f"{median(found['eager']['seconds']):.2f} s"
        lines.append([name, f"{row['gflop']:.0f}", eager, *(_speed_up(row, peer) for peer in LABELS)])
        notes += [f"- {name}: {LABELS[peer]} failed with `{f['failed']}`" for peer, f in found.items() if "failed" in f]
        if median(found.get("accelshim", {}).get("speed_ups", [1])) < 1:
            notes.append(f"- {name}: **accelshim is slower than eager.**")
        if "eager-half" in found:
            notes.append(
                f"- {name}: eager in that dtype ran at {_speed_up(row, 'eager-half')}. OpenVINO computes in bf16 "
                "where the CPU has the instructions, and else in fp32."
            )
    if any("†" in cell for line in lines for cell in line):
        notes.append("- † From an earlier run, as a ratio to the eager of that run.")
    return [
        "## Steady state",
        "Times fp32 eager: the median of interleaved rounds, with the lowest and highest round. Inductor compiles by\n"
        "repeated block where the model has one. Frozen Inductor and OpenVINO keep their own copy of the weights.",
        table(["Workload", "GFLOP", "Eager", *LABELS.values()], lines),
        *(["\n".join(notes)] if notes else []),
    ]


def _errors(rows: Rows) -> list[str]:
    labels = {"eager-half": "Eager, half precision", **LABELS}
    lines = [
        [
            name,
            *(f"{e:.1e}" if (e := row["contenders"].get(peer, {}).get("error")) is not None else "" for peer in labels),
        ]
        for name, row in rows.items()
    ]
    return ["## Error", "Relative L2 distance from fp32 eager.", table(["Workload", *labels.values()], lines)]


def _kernels(rows: Rows) -> list[str]:
    lines = []
    for name, row in rows.items():
        if "seconds" not in (ours := row["contenders"].get("accelshim", {})):
            continue
        kinds = sorted(row["kernel_seconds"].items(), key=lambda item: -item[1])
        total = sum(seconds for _, seconds in kinds)
        shares = ", ".join(f"{kind} {seconds / total:.0%}" for kind, seconds in kinds if seconds >= 0.005 * total)
        compiled = f"{row['compiled_share']:.1%}"
        rate, peak = row["gflop"] / median(ours["seconds"]), row["fma_peak_gflops"]
        matmul = row["kernel_gflop"].get("matmul", 0) / row["kernel_seconds"].get("matmul", math.inf)
        rates = [f"{gflops:.0f} ({gflops / peak:.0%})" if gflops else "" for gflops in (rate, matmul)]
        lines.append([name, f"{peak:.0f}", f"{row['read_gb_per_s']:.0f}", *rates, compiled, shares])
    return [
        "## Where accelshim's time goes",
        "The FMA peak and the read bandwidth are measured beside each row. Rates are in GFLOP/s, with their share of\n"
        "that fp32 peak. Winograd's convolution, counted as direct, and bf16 instructions can pass it. Compiled is\n"
        "the share of the arithmetic inside compiled regions, and `torch` the time in library kernels.",
        table(
            ["Workload", "FMA peak", "Read, GB/s", "Whole step", "Matmuls", "Compiled", "Time by kind of kernel"], lines
        ),
    ]


def _peak(row: dict[str, Any], name: str) -> float:
    """In MB, or 0 if it was not measured."""
    return max((state["peak_mb"] or 0 for state in row.get("starts", {}).get(name, {}).values()), default=0)


def _starts(rows: Rows) -> list[str]:
    lines = []
    for name, row in rows.items():
        eager_peak = _peak(row, "eager")
        for peer, label in LABELS.items():
            if states := row["starts"].get(peer):
                extra = [f"{s['first_seconds'] - s['later_seconds']:.1f} s" for s in states.values()]
                peak = _peak(row, peer)
                ratio = f"{peak / eager_peak:.2f}x" if peak and eager_peak else ""
                lines.append([name, label, *extra, f"{peak:.0f} MB" if peak else "", ratio])
    if not lines:
        return []
    return [
        "## First call and memory",
        "Each figure comes from a fresh process. A start is what the set-up and the first call cost beyond a later\n"
        "call: cold on an empty cache, kernel builds included, and warm on the cache that the cold process left.\n"
        "Memory is the higher peak of the two processes, beside eager's in the same dtype.",
        table(["Workload", "Compiler", "Cold start", "Warm start", "Peak memory", "Times eager's"], lines),
    ]


def _growth(rows: Rows) -> list[str]:
    lines = []
    for name, row in rows.items():
        if growth := row.get("growth"):
            large, small = _peak(row, "accelshim"), _peak(rows.get(growth["of"], {}), "accelshim")
            memory = f"{large / small:.1f}x" if large and small else ""
            lines.append([name, f"{growth['arithmetic']:.1f}x", _spread(growth["time"], digits=1), memory])
    if not lines:
        return []
    return [
        "## Growth",
        "accelshim at ten times the tokens or pixels, over accelshim at the row's own size. The two take turns in one\n"
        "run. Arithmetic counts the multiply-adds of products, convolutions and attention.",
        table(["Workload", "Arithmetic", "Time", "Peak memory"], lines),
    ]


def _chart(rows: Rows, machine: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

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
    axes.set_title(f"One denoiser step on {machine['cpu']}, {machine['threads']} threads", loc="left", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(LABELS), frameon=False)
    figure.savefig(path, dpi=130)
