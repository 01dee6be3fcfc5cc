"""Tables, and the marked sections of a page that hold them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines])


def rewrite_section(page: Path, name: str, body: str) -> None:
    """Put `body` between `<!-- name -->` and `<!-- /name -->`."""
    begin, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.read_text(encoding="utf-8").partition(begin)
    if end not in rest:
        raise ValueError(f"{page} has no section between {begin} and {end}.")
    page.write_text(f"{before}{begin}\n{body}\n{rest[rest.index(end) :]}", encoding="utf-8")
