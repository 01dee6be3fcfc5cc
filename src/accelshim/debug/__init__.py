"""Tools that watch compiled regions run: an accuracy check and a profiler. See docs/control.md."""

from accelshim.debug.accuracy import AccuracyError, check_accuracy
from accelshim.debug.profiler import profile

__all__ = ["AccuracyError", "check_accuracy", "profile"]
