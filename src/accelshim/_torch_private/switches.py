"""Guards that plain `torch.compile` lacks. Import this only from a backend, which runs before they are built."""

from __future__ import annotations

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, ImportSource
from torch._guards import TracingContext

_SDPA_SWITCHES = (
    *(f"_get_{kernel}_sdp_enabled" for kernel in ("flash", "math", "mem_efficient", "cudnn", "overrideable")),
    "_get_sdp_priority_order",
)


def guard_attention_switches() -> None:
    """Have Dynamo compile the current graph again when `sdpa_kernel` chooses other kernels."""
    if TracingContext.try_get() is not None:  # a backend can also be called by hand
        for name in _SDPA_SWITCHES:
            getter = AttrSource(AttrSource(ImportSource("torch"), "_C"), name)
            install_guard(CallFunctionNoArgsSource(getter).make_guard(GuardBuilder.EQUALS_MATCH))
