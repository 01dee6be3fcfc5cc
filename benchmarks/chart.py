"""A run as a picture."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from benchmarks.rounds import EAGER, Rounds, speed_ups

_AHEAD, _LEVEL, _BEHIND = "#0a6fd1", "#9aa0a8", "#d1490a"


def draw(rows: Mapping[str, Mapping[str, Rounds]], title: str, path: Path) -> None:
    """Bars of our speed over eager's, and over that of each row's fastest peer. `rows` has the rounds by title."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.2 + 0.26 * len(rows)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    for place, seconds in enumerate(rows.values()):
        over = speed_ups(seconds)
        bars = [(left, "", over.pop(EAGER))] if EAGER in over else []
        if over:
            bars.append((right, *min(over.items(), key=lambda item: item[1].median)))
        for axes, who, (median, low, high, _) in bars:
            colour = _AHEAD if low > 1 else _BEHIND if high < 1 else _LEVEL
            axes.barh(place, median, 0.66, xerr=[[median - low], [high - median]], color=colour, error_kw={"lw": 0.8})
            axes.text(high, place, f"  {median:.2f} {who}", va="center", fontsize=8)
    for axes, label in ((left, "times eager"), (right, "times the fastest peer")):
        axes.axvline(1, color="black", linewidth=0.7, linestyle="--")
        axes.set_xlabel(f"{label} (grey: inside the noise)")
        axes.margins(x=0.2, y=0.01)
        axes.spines[["top", "right"]].set_visible(False)
    left.set_yticks(range(len(rows)), list(rows), fontsize=9)
    left.invert_yaxis()
    figure.suptitle(f"accelshim on {title}", fontsize=10)
    figure.savefig(path, dpi=120)
