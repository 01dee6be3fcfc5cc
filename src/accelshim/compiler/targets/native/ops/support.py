"""Which ops our kernels compute. Torch's kernels run the others."""

from __future__ import annotations

from accelshim.compiler.program import Op
from accelshim.compiler.program.ops import COMPOSITES
from accelshim.compiler.targets.native.ir.expressions import FLOATS
from accelshim.compiler.targets.native.ops import elementwise

_FLOAT_KERNELS = (COMPOSITES - {"upsample_nearest"}) | {"matmul", "conv"}


def has_kernel(op: Op) -> bool:
    """Whether one of our kernels computes this op, given that loops know its types."""
    if op.kind in ("argsort", "grouped_matmul"):
        return False
    if op.kind not in _FLOAT_KERNELS:
        return True
    if op.kind == "conv" and (op.attrs["transposed"] or len(op.results[0].shape) > 4):
        return False
    if op.kind == "conv" and op.attrs["groups"] > 1 and not elementwise.is_small_depthwise(op):
        return False
    if op.kind in ("conv", "attention") and 0 in op.operands[0].shape:
        return False
    return op.results[0].dtype in FLOATS
