"""The `inductor` target: our passes, then torch's own compiler."""

from __future__ import annotations

import hashlib
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from accelshim._torch_private import inductor as private
from accelshim._torch_private import missing
from accelshim.base import releases
from accelshim.base.errors import CompileError
from accelshim.compiler.capture.origins import is_pinned
from accelshim.compiler.dump import graph_text
from accelshim.compiler.passes import expand_fused
from accelshim.compiler.passes.decisions import decided_on
from accelshim.compiler.targets.base import Context, StoringDelegate
from accelshim.compiler.targets.native.cpu import cpu_signature

# In force for this one compilation, whatever the user has set for their own. Frozen weights would go stale, a CUDA
# graph's outputs are overwritten by its next replay, and Inductor's random numbers are not eager's.
_WITHOUT_TRITON = ("cpu", "mps")  # Inductor writes C++ and Metal for these
_SETTINGS = {"freezing": False, "triton.cudagraphs": False, "fallback_random": True}


class InductorTarget(StoringDelegate):
    name = "inductor"

    def unavailable(self, context: Context) -> str | None:
        if (newer := releases.untested("torch")) and (gone := missing(private)):
            return f"{newer[0]} is newer than accelshim was tested with, and has no {', '.join(gone)}"
        if context.place.type == "cpu":
            try:
                private.inductor_cpp_compiler()
            except RuntimeError:
                return "Inductor finds no C++ compiler. Install g++ or clang++, or name one in CXX"
        elif context.place.type not in _WITHOUT_TRITON and not private.has_triton():
            return f"Inductor needs Triton on {context.place.type}. Install the triton that matches your torch"
        return None

    def takes_whole(self, op: str, args: Sequence[Any]) -> bool:
        if op != "flex_attention":
            return False
        query, kernel_options = args[0], args[6]
        # On a CPU, Inductor has a kernel only for some dtypes and instruction sets, and it gives no log-sum-exp.
        has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX") and sys.platform != "darwin"
        return not query.is_cpu or (has_avx and query.itemsize <= 4 and not kernel_options["OUTPUT_LOGSUMEXP"])

    def compile(self, graph: torch.fx.GraphModule, inputs: Sequence[Any], context: Context) -> Callable[..., Any]:
        # Inductor too keeps half precision in float32 within a kernel. Its switch for that covers the whole graph.
        rounding = {"emulate_precision_casts": True} if decided_on(graph.graph) else {}
        # Inductor cannot fuse across a custom op, so ours are decomposed again.
        expand_fused(graph)
        if context.options.dump_dir is not None:
            context.dump("for_inductor.py", graph_text(graph))
        # The fake inputs carry the symbolic sizes; the real ones would fix them.
        fakes = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
        try:
            with torch.no_grad(), private.without_replacements(is_pinned):
                return private.build(graph, fakes, _SETTINGS | rounding)
        except Exception as error:
            raise CompileError(f"Inductor failed: {type(error).__name__}: {error}") from error

    def fingerprint(self, context: Context) -> str:
        machine: object = cpu_signature()
        if context.place.type != "cpu":
            module = torch.get_device_module(context.place)
            has_name = hasattr(module, "get_device_name")
            machine = machine, has_name and module.get_device_name(context.place)
        if context.place.type not in _WITHOUT_TRITON:
            machine = machine, getattr(importlib.import_module("triton"), "__version__", "")
        return hashlib.sha256(repr((machine, sorted(private.settings().items()))).encode()).hexdigest()[:16]

    def store(self, function: Callable[..., Any], context: Context) -> bytes | None:
        assert isinstance(function, private.Built)
        return private.serialize(function)

    def load(self, artifact: bytes, context: Context) -> Callable[..., Any]:
        return private.deserialize(artifact)
