"""One denoiser step under eager, Inductor, OpenVINO and accelshim. Writes a table and a chart.

    python -m benchmarks.denoisers                                   # the goal rows against every peer
    python -m benchmarks.denoisers held-out --peers --starts         # eager and accelshim alone, steps only
    python -m benchmarks.denoisers --fill-caches                     # compile the peers now, and time nothing

Results are saved after each row, and merged with those that an earlier run on this machine left.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import importlib.metadata
import importlib.util
import json
import multiprocessing
import platform
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import platformdirs
import torch

from accelshim.cli.pipeline import positive
from benchmarks import measurements, publish, workloads
from benchmarks.contenders import CONTENDERS

GROUPS = {"goals": workloads.GOALS, "held-out": workloads.HELD_OUT, "large": workloads.LARGE}
PEERS = [name for name in CONTENDERS if name not in ("eager", "accelshim")]


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def describe_machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = re.search(r"model name\s*: (.*)", text)
    packages = [package for package in ("torch", "diffusers", "openvino") if importlib.util.find_spec(package)]
    return {
        "cpu": name[1] if name else platform.processor() or platform.machine(),
        "vectors": torch.backends.cpu.get_cpu_capability() + " with bf16" * ("bf16" in text),
        "threads": torch.get_num_threads(),
        "versions": {package: importlib.metadata.version(package) for package in packages},
    }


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
    add("rows", nargs="*", metavar="ROW", help=f"any of: {', '.join(rows)} (default: goals)")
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
    add("--publish-only", action="store_true", help="write the table and the chart from the saved results")
    add("--cache", type=Path, default=platformdirs.user_cache_path("accelshim-bench"), help="default: %(default)s")
    add("--out", type=Path, default=Path(__file__).parents[1] / "docs", help="default: docs/")
    args = parser.parse_args()
    if unknown := [row for row in args.rows if row not in rows]:
        parser.error(f"unknown row {unknown[0]!r}; choose from {', '.join(rows)}")
    args.rows = [row for name in args.rows or ["goals"] for row in GROUPS.get(name, [name])]
    needed = ["matplotlib", *({"openvino"} & {*args.peers, *args.starts})]
    if missing := [package for package in needed if not importlib.util.find_spec(package)]:
        parser.error(f"{missing[0]} is not installed: run pip install -e '.[bench]'")
    return args


def main() -> int:
    args = parse_arguments()
    if args.fill_caches:
        for row in args.rows:
            for name in args.peers:
                print(f"{row}: compiling {name}", flush=True)
                in_fresh_process(measurements.fill_cache, row, name, args.cache)
        return 0

    path = args.out / f"{publish.NAME}.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    if args.publish_only and not results:
        raise SystemExit(f"There are no results in {path} to publish.")
    if not args.publish_only and results.get("machine") != describe_machine():
        results = {"machine": describe_machine(), "rows": {}}  # figures of two machines never share a table
    failed = False
    for row in [] if args.publish_only else args.rows:
        began = time.perf_counter()
        try:
            found = measure_row(row, args)
        except Exception as error:  # out of memory, or a checkpoint that cannot be fetched: go on to the next row
            print(f"{row} failed: {type(error).__name__}: {error}", flush=True)
            failed = True
            continue
        failed |= "failed" in found.get("contenders", {}).get("accelshim", {})
        results["rows"][row] = merged(results["rows"].get(row, {}), found)
        args.out.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results, indent=1) + "\n")
        print(f"{row} ({time.perf_counter() - began:.0f} s): {publish.one_line(found)}", flush=True)
    if results["rows"]:
        print(publish.write(results, args.out).read_text(encoding="utf-8"))
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
