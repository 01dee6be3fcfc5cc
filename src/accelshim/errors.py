"""The public path of the errors, for `except` clauses and target plugins."""

from accelshim.base.errors import *  # noqa: F403
