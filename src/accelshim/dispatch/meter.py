"""Counts the arithmetic that a model call does outside compiled regions, so that the report can give the share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from accelshim.compiler.arithmetic import of_call


class Meter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.eager = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.eager += of_call(getattr(func, "__name__", ""), [*args, *(kwargs or {}).values()], result)
        return result
