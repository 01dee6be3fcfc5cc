"""One denoiser step under eager, Inductor, OpenVINO and accelshim. Rewrites the tables of docs/benchmarks.md.

    python -m benchmarks.denoisers                                   # the goal rows against every peer
    python -m benchmarks.denoisers held-out --peers --starts         # eager and accelshim alone, steps only
    python -m benchmarks.denoisers --fill-caches                     # compile the peers now, and time nothing
    python -m benchmarks.denoisers --against ../other                # accelshim beside another checkout of it

Results are saved after each row in this machine's own file, and merged with those of its earlier runs.
"""

from __future__ import annotations

import argparse
import importlib.util
import tempfile
import time
from pathlib import Path
from typing import Any

import platformdirs

from accelshim.cli.pipeline import expanded, positive
from benchmarks import against, measurements, publish, record, workloads
from benchmarks.contenders import CONTENDERS
from benchmarks.processes import in_fresh_process

GROUPS = {"goals": workloads.GOALS, "parts": workloads.PARTS, "held-out": workloads.HELD_OUT, "large": workloads.LARGE}
PEERS = [name for name in CONTENDERS if name not in ("eager", "accelshim")]


def measure_row(row: str, args: argparse.Namespace) -> dict[str, Any]:
    starts = {}
    caches = dict.fromkeys(["accelshim", *args.peers], args.cache)
    with tempfile.TemporaryDirectory(prefix="accelshim-bench-") as scratch:
        for name in args.starts:
            empty = Path(scratch, name)
            states = ["cold"] if name == "eager" else ["cold", "warm"]
            starts[name] = {state: in_fresh_process(measurements.start, row, name, empty) for state in states}
            if name in caches:
                caches[name] = empty  # it is full now
        result = in_fresh_process(measurements.contest, row, caches, args.rounds) if args.rounds else {}
    return {**result, "starts": starts}


def merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """A contender that was measured again is replaced whole; the others keep their earlier figures."""
    by_name = {part: {**old.get(part, {}), **new.get(part, {})} for part in ("contenders", "starts")}
    return {**old, **new, **by_name}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    rows = [*GROUPS, *workloads.WORKLOADS]
    add("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(rows)} (default: goals parts)")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all")
    add(
        "--starts",
        nargs="*",
        choices=list(CONTENDERS),
        default=["eager", "accelshim"],
        help="whose first call and peak memory to measure, in fresh processes (default: eager accelshim)",
    )
    add("--rounds", type=positive, default=11, help="default: %(default)s")
    add("--starts-only", dest="rounds", action="store_const", const=0, help="time no steps")
    add("--fill-caches", action="store_true", help="compile the peers into --cache and stop")
    add(
        "--against",
        type=expanded,
        metavar="CHECKOUT",
        help="time accelshim beside that one's; no peers, nothing stored",
    )
    add("--publish-only", action="store_true", help="write the tables and the charts from the saved results")
    add("--cache", type=expanded, default=platformdirs.user_cache_path("accelshim-bench"), help="default: %(default)s")
    add(
        "--out",
        type=expanded,
        default=record.RESULTS,
        help="another folder gets a page of its own (default: benchmarks/results/)",
    )
    args = parser.parse_args()
    if unknown := [row for row in args.rows if row not in rows]:
        parser.error(f"unknown row {unknown[0]!r}; choose from {', '.join(rows)}")
    args.rows = [row for name in args.rows or ["goals", "parts"] for row in GROUPS.get(name, [name])]
    if args.against:
        if not (args.against / "src/accelshim").is_dir() or not args.rounds:
            parser.error("--against takes a checkout that has src/accelshim, and cannot go with --starts-only")
        return args
    needed = ["matplotlib", *({"openvino"} & {*args.peers, *args.starts})]
    if missing := [package for package in needed if not importlib.util.find_spec(package)]:
        parser.error(f"{missing[0]} is not installed: run pip install -e '.[bench]'")
    return args


def main() -> int:
    args = parse_arguments()
    if args.against:
        for row in args.rows:
            print(against.compare(row, args.against, args.cache, args.rounds), flush=True)
        return 0
    if args.fill_caches:
        for row in args.rows:
            for name in args.peers:
                print(f"{row}: compiling {name}", flush=True)
                in_fresh_process(measurements.fill_cache, row, name, args.cache)
        return 0

    if args.publish_only:
        if not (machines := record.stored(args.out)):
            raise SystemExit(f"There are no results in {args.out} to publish.")
        for path, results in machines.items():
            publish.chart(results, path.with_suffix(".png"))
        print(f"Wrote {publish.write(args.out)}")
        return 0

    here = record.Record(args.out, "denoisers", ["torch", "diffusers", "openvino"])
    failed = False
    for row in args.rows:
        began = time.perf_counter()
        try:
            found = measure_row(row, args)
        except Exception as error:  # out of memory, or a checkpoint that cannot be fetched: go on to the next row
            print(f"{row} failed: {type(error).__name__}: {error}", flush=True)
            failed = True
            continue
        failed |= "failed" in found.get("contenders", {}).get("accelshim", {})
        here.rows[row] = merged(here.rows.get(row, {}), found)
        here.save()
        print(f"{row} ({time.perf_counter() - began:.0f} s): {publish.one_line(found)}", flush=True)
    if here.rows:
        publish.chart(here.data, here.path.with_suffix(".png"))
        print(f"Wrote {here.path} and {publish.write(args.out)}")
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
