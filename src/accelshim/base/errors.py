"""What accelshim raises and warns with."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

# Reasons for a CompileError that are no fault of the compiler's: no program could do better.
DATA_DEPENDENT_SHAPE = "the shape of a tensor depends on the data"
LOOPS_OVER_A_SIZE = "it loops in Python over a size, so that each size would be a trace"
COMPUTES_NOTHING = "it computes nothing"


class AccelError(RuntimeError):
    """Base of every error that accelshim raises itself."""


class OptionError(AccelError, ValueError):
    """An argument or environment variable has a value that is not accepted."""


class UnsupportedObjectError(AccelError, TypeError):
    """The object is not a pipeline or a model."""


class UnavailableError(AccelError):
    """A device, target or kernel that was asked for cannot be used here."""


class CompileError(AccelError):
    """A region could not be traced, lowered or built."""


class LoopError(CompileError):
    """A trace has stopped at a long loop, as it would in each call for which the expression `condition` is true."""

    def __init__(self, reason: str, condition: str) -> None:
        super().__init__(reason)
        self.condition = condition


class PackageError(AccelError):
    """An exported package cannot be written, read or used here."""


class StrictError(AccelError):
    """Something would have fallen back to eager, and `strict=True` forbids that."""


class AccelWarning(UserWarning):
    """The result is right, but it was not produced the way that was asked for."""


def unknown_choice(what: str, given: object, choices: Iterable[str]) -> OptionError:
    """The error for a name that is not among `choices`; it lists them."""
    names = sorted(choices)
    close = difflib.get_close_matches(str(given), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return OptionError(f"Unknown {what} {given!r}.{hint} Valid choices: {', '.join(names)}.")
