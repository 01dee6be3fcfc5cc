"""Choosing between a program of fixed sizes and one of variable sizes, for a pass through the whole model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from accelshim.adapters.generate.forward_pass import ForwardPass
from accelshim.dispatch.dispatcher import Dispatcher
from accelshim.dispatch.model_state import ModelState
from accelshim.dispatch.region import MakeDispatcher, Region

# The batch, and the lengths of a prompt, the cache and the encoder's output, by Dynamo's names.
_VARYING = (
    r"L\['kwargs'\]\['(mask|ring)'\]",
    r"L\['kwargs'\]\['(buffers|cross|inputs|states)'\]:0",
    r"L\['kwargs'\]\['(buffers|cross)'\]:2",
    r"L\['kwargs'\]\['inputs'\]:1",
)


class WholeModel:
    """Runs a `ForwardPass` as one program.

    A trace with variable sizes takes twice as long, so the first sizes that are seen get a trace of their own, unless
    they are known to vary.
    """

    def __init__(self, where: str, state: ModelState, dispatcher: MakeDispatcher = Dispatcher) -> None:
        self._fixed, self._variable = (
            Region(where, state, lambda whole: True, varying, dispatcher) for varying in ((), _VARYING)
        )
        self._first: list[torch.Size] = []

    def __call__(self, whole: ForwardPass, arguments: dict[str, Any], varies: bool) -> Any:
        given = (arguments["mask"], arguments["ring"], *arguments["inputs"].values())
        shapes = [value.shape for value in given if isinstance(value, Tensor)]
        self._first = self._first or shapes
        return (self._fixed if shapes == self._first and not varies else self._variable).forward(whole, (), arguments)
