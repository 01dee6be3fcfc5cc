"""What accelshim raises and warns with."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from accelshim.base.reasons import Cause, Reason


class AccelError(RuntimeError):
    """Base of every error that accelshim raises itself."""


class OptionError(AccelError, ValueError):
    """An argument or environment variable has a value that is not accepted."""


class UnsupportedObjectError(AccelError, TypeError):
    """The object is not a pipeline or a model."""


class UnavailableError(AccelError):
    """A device, target or kernel that was asked for cannot be used here."""


class CompileError(AccelError):
    """A region could not be traced, lowered or built. Plain text stands for a reason of the class's usual `cause`."""

    cause = Cause.UNSUPPORTED

    def __init__(self, reason: str | Reason = "") -> None:
        self.reason = reason if isinstance(reason, Reason) else Reason(self.cause, reason)
        super().__init__(self.reason.text)


class ForbiddenError(CompileError):
    """Compiling would work, but is ruled out for now."""

    cause = Cause.THIS_CALL


class PackageError(AccelError):
    """An exported package cannot be written, read or used here."""


class StrictError(AccelError):
    """Something would have fallen back to eager, and `strict=True` forbids that."""

    @classmethod
    def listing(cls, fallbacks: Iterable[tuple[str, str]]) -> StrictError:
        """For these fallbacks, each a place and what happened there."""
        lines = "".join(f"\n  {where}: {text}" for where, text in dict.fromkeys(fallbacks))
        return cls(f"With strict=True nothing may fall back to eager, and these would:{lines}")


class AccelWarning(UserWarning):
    """The result is right, but it was not produced the way that was asked for."""


def unknown_choice(what: str, given: object, choices: Iterable[str]) -> OptionError:
    """The error for a name that is not among `choices`; it lists them."""
    names = sorted(choices)
    close = difflib.get_close_matches(str(given), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return OptionError(f"Unknown {what} {given!r}.{hint} Valid choices: {', '.join(names)}.")
