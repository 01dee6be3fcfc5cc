"""Rewrites of the functional ATen graph, in the order in which they run.

A pass is a function of a graph and a `Device`. It edits the graph in place, leaves it runnable, and returns how many
changes it made.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

from torch.fx import GraphModule

from accelshim.base.options import Options
from accelshim.compiler import fused_ops
from accelshim.compiler.dump import graph_text
from accelshim.compiler.passes import attention, complex_parts, elementwise, narrow, norms, rope, user
from accelshim.compiler.passes.edit import Rewrite, drop_unused_sizes
from accelshim.compiler.passes.match import aten, nodes, val
from accelshim.devices.attention import is_pinned
from accelshim.devices.record import Device

REPAIRS = (narrow.split_as_slices, complex_parts.complex_as_real, narrow.narrow_float64, narrow.narrow_int64)
FUSIONS = (norms.rms_norm, rope.rope, elementwise.gelu, attention.attention)

# What `disable=` accepts: each pass, and each stage as a whole.
PASS_NAMES = (*(each.__name__ for each in (*REPAIRS, *FUSIONS)), "repairs", "fusions")


def run_passes(
    graph: GraphModule,
    device: Device,
    options: Options,
    *,
    fuse: bool = True,
    pin: bool = True,
    dump: Callable[[str, str], None] | None = None,
) -> dict[str, int]:
    """Rewrite `graph` in place. Returns how often each pass fired, for those that did."""
    fired: collections.Counter[str] = collections.Counter()

    def record(name: str, count: int) -> None:
        fired[name] += count
        if count and dump is not None and options.dump_dir is not None:
            dump(f"after_{name}.py", graph_text(graph))

    def run_stage(stage: str, passes: Sequence[Callable[[GraphModule, Device], int]]) -> None:
        for each in passes:
            if stage not in options.disable and each.__name__ not in options.disable:
                record(each.__name__, each(graph, device))

    for function in options.passes_before:
        record(user.name_of(function), user.run_user_pass(function, graph, device))
    run_stage("repairs", REPAIRS)
    if fuse:
        with user.hiding(graph, options.leave_on_aten):
            run_stage("fusions", FUSIONS)
    for function in options.passes_after:
        record(user.name_of(function), user.run_user_pass(function, graph, device))
    if pin:
        pin_attention(graph, device, options)
    drop_unused_sizes(graph)
    graph.recompile()
    return dict(+fired)


def pin_attention(graph: GraphModule, device: Device, options: Options) -> None:
    """Give attention to the kernel that the user or the device names, if there is one."""
    if any(nodes(graph, fused_ops.attention)) and is_pinned(options.attention, device):
        attention.pin_kernel(graph, options.attention)


def expand_fused(graph: GraphModule) -> None:
    """Spell our fused ops in ATen again, attention as SDPA, for a compiler that does not know them."""
    for op, definition in fused_ops.DEFINITIONS.items():
        for node in nodes(graph, op):
            rewrite = Rewrite(node)
            if op is fused_ops.attention:  # tracing would settle which of SDPA's kernels runs
                *tensors, scale, causal = node.args
                grouped = fused_ops.is_grouped(*map(val, tensors[:3]))
                sdpa = aten.scaled_dot_product_attention.default
                rewrite.finish(rewrite.call(sdpa, *tensors, 0.0, causal, scale=scale, enable_gqa=grouped))
            else:
                rewrite.finish(rewrite.trace(definition, *node.args))
    graph.recompile()
