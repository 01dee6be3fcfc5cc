"""Our tracer beside AOTAutograd, on Dynamo's graph of a model's first block: `python -m benchmarks.tracer [ROW]`.

Each turns that graph into a functional ATen graph. The figure is process CPU time, the median of interleaved rounds.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch._functorch.aot_autograd import aot_export_module
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule

from accelshim.base.options import Options
from accelshim.cli.pipeline import positive
from accelshim.compiler.aten import to_aten
from benchmarks import workloads


def first_block_graph(case: workloads.Case) -> tuple[GraphModule, list[torch.Tensor]]:
    captured = []

    def keep(graph: GraphModule, inputs: list[torch.Tensor]) -> Callable[..., Any]:
        captured.append((graph, inputs))
        return graph.forward

    block = next(module for module in case.model.modules() if type(module).__name__.endswith("TransformerBlock"))
    block.compile(backend=keep, fullgraph=True, dynamic=False)
    case.step()
    return captured[0]


@torch.no_grad()
def measure(row: str, rounds: int) -> dict[str, tuple[float, int]]:
    """For each tracer, its CPU seconds and the number of ops in its graph."""
    graph, inputs = first_block_graph(workloads.build(row))
    for node in graph.graph.nodes:
        node.meta.pop("example_value", None)  # they belong to the fake mode of Dynamo's trace
    tracers = {
        "accelshim": lambda fakes: to_aten(graph, fakes, Options()),
        "AOTAutograd": lambda fakes: aot_export_module(graph, fakes, trace_joint=False)[0],
    }
    seconds: dict[str, list[float]] = {name: [] for name in tracers}
    ops = {}
    for _ in range(1 + rounds):  # the first pays for imports and fills torch's caches
        for name, trace in tracers.items():
            mode = FakeTensorMode()
            fakes = [mode.from_tensor(tensor.detach()) for tensor in inputs]
            start = time.process_time()
            traced = trace(fakes)
            seconds[name].append(time.process_time() - start)
            ops[name] = sum(node.op == "call_function" for node in traced.graph.nodes)
    return {name: (median(seconds[name][1:]), ops[name]) for name in tracers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", nargs="?", default="pixart", choices=["pixart", "flux2", "sd3", "wan", "smoke"])
    parser.add_argument("--rounds", type=positive, default=7, help="default: %(default)s")
    args = parser.parse_args()
    for name, (seconds, ops) in measure(args.row, args.rounds).items():
        print(f"{name}: {1000 * seconds:.0f} ms of CPU time, {ops} ops")


if __name__ == "__main__":
    main()
