"""Stops a trace at a Python loop whose count is a size. Import this only to trace.

Dynamo unrolls such a loop and pins the size, so a recurrent model would cost a trace for each length of text.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._dynamo.variables import BuiltinVariable, ConstantVariable, SymNodeVariable

from accelshim._torch_private.misses import wrapping
from accelshim._torch_private.slices import NoSliceError, Slice

MOST_ROWS = 8  # of a batch or of a list, for which a loop is unrolled; each count is a trace
_MOST_STEPS = 1  # along any other size: one token, or one chunk of them


class TooLongError(Exception):
    """The same happens in each call for which `condition`, an expression in Dynamo's names, is true."""

    def __init__(self, tx: Any, count: int | torch.SymInt, most: int) -> None:
        super().__init__(f"a loop has more than {most} rounds")
        self.where = f" ({Path(tx.f_code.co_filename).name}:{tx.lineno})"
        found = Slice(count, lambda tensor: False)
        self.condition = f"{found.template.format(*(source.name for source in found.sources))} > {most}"


def stopping_at_loops(unrolled: Collection[str]) -> contextlib.AbstractContextManager[None]:
    """Raises TooLongError, but for a loop in one of the packages `unrolled`. Hold Dynamo's lock."""

    def call(variable: Any, original: Callable[..., Any], tx: Any, args: Any, kwargs: Any) -> Any:
        if variable.fn is range and str(tx.f_globals.get("__name__")).partition(".")[0] not in unrolled:
            with contextlib.suppress(NoSliceError):
                args = _bounds(tx, [arg.realize() for arg in args])
        return original(variable, tx, args, kwargs)

    return wrapping((BuiltinVariable, "call_function", call))


def _bounds(tx: Any, args: list[Any]) -> list[Any]:
    """The arguments for `range`."""
    values: list[Any] = [getattr(x, "sym_num" if isinstance(x, SymNodeVariable) else "value", None) for x in args]
    if not 1 <= len(values) <= 3 or not all(isinstance(value, int | torch.SymInt) for value in values):
        return args
    start, stop, step = (0, *values, 1) if len(values) == 1 else (*values, 1)[:3]
    if not isinstance(step, int) or step == 0:
        return args
    count = ((stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step)
    if not isinstance(count, torch.SymInt) or count.node.expr.is_number or count.node.hint is None:
        return args
    if count.node.hint > (most := MOST_ROWS if _is_of_rows(count) else _MOST_STEPS):
        raise TooLongError(tx, count, most)
    if isinstance(start, int) and tx.next_instruction.opname == "GET_ITER":  # which cannot tell where it stops
        return [*map(ConstantVariable.create, (start, start + int(count) * step, step))]
    return args


def _is_of_rows(count: torch.SymInt) -> bool:
    """Whether it follows from the first sizes of tensors alone."""

    def is_first_size(source: Any) -> bool:
        return isinstance(source, TensorPropertySource) and (source.prop, source.idx) == (TensorProperty.SIZE, 0)

    sources = count.node.shape_env.var_to_sources
    return all(any(map(is_first_size, sources.get(symbol, ()))) for symbol in count.node.expr.free_symbols)
