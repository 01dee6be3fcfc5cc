"""`accelshim cache`: show, verify or clear the compile cache."""

from __future__ import annotations

import argparse
import collections
import contextlib
from typing import TYPE_CHECKING

from accelshim.base.errors import OptionError

if TYPE_CHECKING:
    from accelshim.store.cache import Cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=("show", "verify", "clear"),
        default="show",
        help="verify exits with 1 if an entry is damaged; clear removes accelshim's files and no others",
    )
    parser.add_argument("--cache-dir", metavar="FOLDER", help="default: ACCELSHIM_CACHE_DIR, or the user's cache")


def run(args: argparse.Namespace) -> int:
    from accelshim.cli.tables import print_table
    from accelshim.store.cache import Cache

    cache = Cache(args.cache_dir)
    try:
        if args.action == "verify":
            return _verify(cache)
        if args.action == "clear":
            held = summary(cache)
            cache.clear()
            print(f"Removed {held} from {cache.folder}.")
        else:
            rows = [(kind, _amount(sizes)) for kind, sizes in sorted(_sizes(cache).items())]
            print_table(
                [*rows, ("in all", summary(cache)), ("limit", f"{cache.limit >> 20} MB")], title=str(cache.folder)
            )
    except OSError as error:
        raise OptionError(f"Cannot {args.action} the cache in {cache.folder}: {error}.") from error
    return 0


def summary(cache: Cache) -> str:
    return _amount([size for sizes in _sizes(cache).values() for size in sizes])


def _verify(cache: Cache) -> int:
    damaged = cache.damaged()
    for path in damaged:
        print(f"damaged: {path.name}")
    outcome = f"{len(damaged)} damaged. Each is rebuilt when it is next needed" if damaged else "all sound"
    print(f"Checked {summary(cache)} in {cache.folder}: {outcome}.")
    return 1 if damaged else 0


def _sizes(cache: Cache) -> dict[str, list[int]]:
    sizes = collections.defaultdict(list)
    for path in cache.entries():
        with contextlib.suppress(FileNotFoundError):  # another process may evict it meanwhile
            sizes[path.name.partition("-")[0]].append(path.stat().st_size)
    return sizes


def _amount(sizes: list[int]) -> str:
    return f"{len(sizes)} {'entry' if len(sizes) == 1 else 'entries'} ({sum(sizes) / 2**20:.1f} MB)"
