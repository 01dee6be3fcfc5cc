"""Lays out the buffers that live within one native stage, so that those that live at the same time do not overlap."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from accelshim.compiler.program.polynomial import atom, content, is_symbolic, larger, terms_of, typical
from accelshim.compiler.targets.native.ir.views import Buffer

_ALIGNMENT = 64


def lay_out(spans: Mapping[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, Any], Any]:
    """Each buffer's offset, and the bytes for all. `spans` holds the first and last step that use a buffer.

    Typical sizes decide which buffer lies above which. At any sizes, one then starts where the last below it ends.
    """
    sizes = {buffer: _bytes(buffer.numel * buffer.dtype.itemsize) for buffer in spans}
    starts = _first_fit(spans, sizes)
    tops: dict[int, frozenset[Any]] = {}  # by step, the ends of which one is the highest
    offsets = {}
    for buffer in sorted(spans, key=starts.__getitem__):
        steps = range(spans[buffer][0], spans[buffer][1] + 1)
        below = _highest(tops[step] for step in steps if step in tops)
        offsets[buffer] = larger(*below)
        tops.update(dict.fromkeys(steps, frozenset(end + sizes[buffer] for end in below)))
    return offsets, larger(*_highest(tops.values()))


def _bytes(size: Any) -> Any:
    """Rounded up. A symbolic size becomes a multiple of one atom, so that no atom here can be negative."""
    size = (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    return content(size) * atom(f"({size // content(size)})") if is_symbolic(size) else size


def _first_fit(spans: Mapping[Buffer, tuple[int, int]], sizes: Mapping[Buffer, Any]) -> dict[Buffer, int]:
    """Fixed sizes choose first, and the largest first: each the lowest place that is free while it lives."""
    taken: dict[int, list[tuple[int, int]]] = {}  # by step
    starts = {}
    for buffer in sorted(spans, key=lambda buffer: (is_symbolic(sizes[buffer]), -typical(sizes[buffer]))):
        steps = range(spans[buffer][0], spans[buffer][1] + 1)
        start, size = 0, typical(sizes[buffer])
        for begin, end in sorted({block for step in steps for block in taken.get(step, ())}):
            if begin >= start + size:
                break
            start = max(start, end)
        for step in steps:
            taken.setdefault(step, []).append((start, start + size))
        starts[buffer] = start
    return starts


def _highest(groups: Iterable[frozenset[Any]]) -> frozenset[Any]:
    return _unsurpassed(frozenset([0]).union(*groups))


@functools.lru_cache(maxsize=1024)
def _unsurpassed(ends: frozenset[Any]) -> frozenset[Any]:
    def surpasses(a: Any, b: Any) -> bool:
        return a != b and all(count > 0 for _, count in terms_of(a - b))

    if not is_symbolic(*ends):
        return frozenset([max(ends)])
    return frozenset(end for end in ends if not any(surpasses(other, end) for other in ends))
