"""Aligned text for the terminal."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table


def print_table(rows: Iterable[Sequence[str]], *, header: Sequence[str] = (), title: str = "") -> None:
    table = Table(*header, box=None, show_header=bool(header), padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*row)
    for column in table.columns:
        column.overflow = "fold"
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # a line in a log or a pipe is not wrapped, so that it can be searched
    if title:
        console.print(title, style="bold")
    with console.capture() as capture:
        console.print(table)
    print(*(line.rstrip() for line in capture.get().splitlines()), sep="\n", end="\n\n")
