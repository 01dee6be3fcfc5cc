"""Products of one left operand, such as a query, a key and a value, become one step that packs it once."""

from __future__ import annotations

from collections.abc import Collection

from accelshim.compiler.targets.native.ir.steps import NativeStep, Step, Word
from accelshim.compiler.targets.native.ir.views import Buffer, Role

# These follow kernels.h.
_MAX_PRODUCTS = 3
_COUNT_WORD = 9  # of `as_matmul_args`; what comes before it describes the left operand


def merge_siblings(steps: list[Step], overwritten: Collection[Buffer]) -> list[Step]:
    """Move each product up into an earlier one of the same left operand, if all that it reads is ready by then.

    Outside the buffers that are `overwritten` each element is written once, so it cannot be written too early.
    """
    merged: list[Step] = []
    first: dict[tuple[Word, ...], int] = {}
    written: dict[Buffer, int] = {}
    for step in steps:
        place = len(merged)
        if isinstance(step, NativeStep) and step.kernel == "matmul":
            (out,), left = step.writes, tuple(step.words[:_COUNT_WORD])
            at = first.get(left, -1)
            ready = all(written.get(buffer, -1) < at for buffer in step.buffers if buffer is not out)
            free = out not in overwritten and out.role is not Role.INPUT
            if ready and free and isinstance(host := merged[at], NativeStep) and _take(host, step):
                place = at
            else:
                first[left] = place
        if place == len(merged):
            merged.append(step)
        for buffer in step.writes:
            written[buffer] = max(place, written.get(buffer, -1))
    return merged


def _take(host: NativeStep, step: NativeStep) -> bool:
    count = host.words[_COUNT_WORD]
    if not isinstance(count, int) or count == _MAX_PRODUCTS:
        return False
    host.words[_COUNT_WORD] = count + 1
    host.words += step.words[_COUNT_WORD + 1 :]
    host.writes += step.writes
    host.label += " and" + step.label.partition(" x")[2]
    host.flops += step.flops
    host.fusions += [*step.fusions, "merged_matmuls"]
    return True
