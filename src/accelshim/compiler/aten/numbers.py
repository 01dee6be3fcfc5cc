"""The Python function behind each kind of node in torch's symbolic expressions, by the name of its class."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

# Those of two arguments are applied from left to right if there are more.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{"Add": operator.add, "Mul": operator.mul, "Abs": operator.abs, "Max": torch.sym_max, "Min": torch.sym_min},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), operator.pow),
    **dict.fromkeys(("floor", "FloorToInt"), math.floor),
    **dict.fromkeys(("ceiling", "CeilToInt"), math.ceil),
    **{"TruncToInt": math.trunc, "RoundToInt": round, "ToFloat": torch.sym_float, "OpaqueUnaryFn_sqrt": torch.sym_sqrt},
    **{"Equality": operator.eq, "Unequality": operator.ne, "StrictLessThan": operator.lt, "LessThan": operator.le},
    **{"StrictGreaterThan": operator.gt, "GreaterThan": operator.ge},
    **{"And": operator.and_, "Or": operator.or_, "Not": torch.sym_not},
}
