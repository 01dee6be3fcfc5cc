"""`make bench`: accelshim beside eager and each specialist engine, in one run.

A full run saves benchmarks/results.json after each row, and then writes docs/benchmarks.md and the README's table.
Named rows are only printed.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import time
import traceback
from typing import Any

from benchmarks import against, page, results, rows
from benchmarks.processes import in_fresh_process
from benchmarks.settings import Settings, folder, positive


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(rows.ROWS)}, or a name in benchmarks/workloads.py")
    add("--rounds", type=positive, help="default: each row's own")
    add("--resume", action="store_true", help="measure only the rows that the saved run of this commit lacks")
    add("--page", action="store_true", help="only write the page again, from the saved run")
    add("--against", type=folder, metavar="CHECKOUT", help="time accelshim beside another checkout of it, and print")
    Settings.add_options(parser)
    args = parser.parse_args()
    try:
        args.chosen = {name: rows.named(name) for name in args.rows or rows.ROWS}
    except ValueError as error:
        parser.error(str(error))
    modes = [f"--{mode}" for mode in ("resume", "page", "against", "prepare") if getattr(args, mode)]
    if len(modes) > 1:
        parser.error(f"{' and '.join(modes)} do not go together")
    if (args.resume or args.page) and args.rows:
        parser.error(f"{modes[0]} takes no rows")
    if (args.resume or args.page) and not results.PATH.exists():
        parser.error(f"there is no saved run in {results.PATH}")
    if args.against and not (args.against / "src/accelshim").is_dir():
        parser.error("--against takes a checkout that has src/accelshim")
    if args.against and (others := [name for name in args.rows if args.chosen[name].module not in against.MODULES]):
        parser.error(f"--against times steps and greedy decoding, and not {others[0]}")
    if not (args.rows or args.against or args.prepare or importlib.util.find_spec("matplotlib")):
        parser.error("the chart needs matplotlib: run pip install -e '.[bench]'")
    return args


def _measure(name: str, row: rows.Row, args: argparse.Namespace) -> dict[str, Any] | None:
    began = time.perf_counter()
    try:
        found = in_fresh_process(row.call, "measure", Settings.of(args), args.rounds or row.rounds)
    except Exception:  # out of memory, or a checkpoint that cannot be fetched: the other rows can still be measured
        print(f"{name} failed:\n{traceback.format_exc()}", flush=True)
        return None
    found["took_seconds"] = round(time.perf_counter() - began)
    print(f"{name} ({found['took_seconds']} s): {page.one_line(found)}", flush=True)
    return found


def _full_run(args: argparse.Namespace) -> bool:
    run = results.resumed(Settings.of(args)) if args.resume else results.begun(Settings.of(args))
    for name, row in args.chosen.items():
        if name not in run["rows"] and (found := _measure(name, row, args)):
            run["rows"][name] = found
            results.save(run)
    if failed := [name for name in args.chosen if name not in run["rows"]]:
        print(f"The page is not written, since {', '.join(failed)} failed. --resume tries again; --page writes it.")
        return False
    print(f"Wrote {results.PATH} and {page.write(run)}")
    return True


def main() -> int:
    args = _parse()
    if args.page:
        print(f"Wrote {page.write(results.load())}")
    elif args.prepare:
        for name, row in args.chosen.items():
            print(f"Preparing {name}", flush=True)
            in_fresh_process(row.call, "prepare", Settings.of(args))
    elif args.against:
        for name, row in args.chosen.items():
            if row.module in against.MODULES:
                print(against.compare(name, args.against, Settings.of(args), args.rounds or row.rounds), flush=True)
    elif args.rows:
        failed = False
        for name, row in args.chosen.items():
            if found := _measure(name, row, args):
                print(f"  {json.dumps(results.summary(found))}", flush=True)
            failed |= not found
        return int(failed)
    else:
        return int(not _full_run(args))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
