"""The options of the benchmarks that time named rows."""

from __future__ import annotations

import argparse
from collections.abc import Collection
from pathlib import Path

import platformdirs

from accelshim.cli.pipeline import positive
from benchmarks import record


def parse(parser: argparse.ArgumentParser, rows: Collection[str], rounds: int) -> argparse.Namespace:
    """Add them to `parser`, and read the command line."""
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(rows)} (default: all)")
    add("--rounds", type=positive, default=rounds, help="default: %(default)s")
    add("--cache", type=Path, default=platformdirs.user_cache_path("accelshim-bench"), help="default: %(default)s")
    add("--out", type=Path, default=record.RESULTS, help="default: benchmarks/results/")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(rows):
        parser.error(f"unknown row {min(unknown)!r}; choose from {', '.join(rows)}")
    return args
