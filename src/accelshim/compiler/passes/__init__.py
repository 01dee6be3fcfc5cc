"""Rewrites of the functional ATen graph, in the order in which they run."""

from __future__ import annotations

from collections.abc import Callable

from torch.fx import GraphModule

from accelshim.compiler.passes import fused_ops as fused_ops
from accelshim.devices.record import Device
from accelshim.options import Options

PASS_NAMES = (
    *("split_as_slices", "complex_as_real", "narrow_float64", "narrow_int64", "simplify", "cse"),
    *("rms_norm", "rope", "ada_layer_norm", "gelu", "gated_activation", "attention", "mul_add"),
)


def run_passes(
    graph: GraphModule,
    device: Device,
    options: Options,
    *,
    fuse: bool = True,
    dump: Callable[[str, str], None] | None = None,
) -> dict[str, int]:
    """Rewrite `graph` in place, and return how often each pass fired."""
    return {}
