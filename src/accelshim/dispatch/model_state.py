"""What the regions of one model have in common."""

from __future__ import annotations

from accelshim.compiler.backend import Compiler
from accelshim.dispatch.failures import Failures
from accelshim.dispatch.traces import Traces


class ModelState:
    def __init__(self, compiler: Compiler) -> None:
        self.compiler = compiler
        self.traces = Traces(compiler)
        self.failures = Failures()
        self.eager_seconds = 0.0  # spent on timing eager code for the report
        self.changed = True  # since the share of compiled arithmetic was last measured
