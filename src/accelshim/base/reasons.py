"""Why code runs eager. The dispatcher decides by the `Cause`; the report, the warning and `strict` only read it."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Cause(enum.Enum):
    # On purpose: no program could do better.
    RULED_OUT = enum.auto()  # by the call or by a setting, as when it needs gradients
    TOO_SMALL = enum.auto()  # to gain from compiling, beside code that runs eager
    COMPUTES_NOTHING = enum.auto()
    DATA_DEPENDENT_SHAPE = enum.auto()
    WRAPPED = enum.auto()  # a `forward` in it keeps state in Python
    LONG_LOOP = enum.auto()  # over a size; a shorter input may compile

    # Fallbacks: we meant to compile it.
    UNSUPPORTED = enum.auto()  # it cannot be traced, lowered or built
    THIS_CALL = enum.auto()  # the next call may well compile, as when only this one's inputs overlap

    @property
    def is_fallback(self) -> bool:
        return self in (Cause.UNSUPPORTED, Cause.THIS_CALL)

    @property
    def lasts(self) -> bool:
        """Whether a call of the same kind, at any size, will meet it again."""
        return self not in (Cause.LONG_LOOP, Cause.THIS_CALL)


class Reason(NamedTuple):
    """`text` is for the user alone. `condition`, an expression on a call, says for which calls a LONG_LOOP is long."""

    cause: Cause
    text: str
    condition: str = "True"
