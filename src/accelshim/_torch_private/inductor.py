"""Inductor's entry point, and what tells whether it can run."""

from accelshim._torch_private import lazy

NAMES = {
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "counters": "torch._dynamo.utils:counters",
    "has_triton": "torch.utils._triton:has_triton",
    "inductor_cpp_compiler": "torch._inductor.cpp_builder:get_cpp_compiler",
}

__getattr__ = lazy(globals(), NAMES)


def graphs_from_cache() -> int:
    """How many graphs Inductor has found in its own cache, in this process."""
    return __getattr__("counters")["inductor"]["fxgraph_cache_hit"]
