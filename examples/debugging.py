"""The three debugging tools: stage dumps, the profiler, and the accuracy check catching a wrong pass."""

from pathlib import Path

import torch

from accelshim import enable_accel
from accelshim.debug import AccuracyError, check_accuracy, profile
from accelshim.testing.pipelines import tiny_inputs, tiny_pipeline


def wrong_pass(graph, device):
    nodes = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.gelu.default)
    for node in nodes:
        node.target, node.kwargs = torch.ops.aten.relu.default, {}
    return len(nodes)


out, inputs = Path("out", "debugging"), tiny_inputs("pixart-sigma")
pipe = enable_accel(tiny_pipeline("pixart-sigma"), dump_dir=out / "stages")
pipe(**inputs)
print("Dumped", *sorted(path.name for path in (out / "stages").iterdir()))

with profile() as times:
    pipe(**inputs)
print(times)
times.export_chrome_trace(out / "trace.json")

pipe = enable_accel(tiny_pipeline("pixart-sigma"), passes_before=[wrong_pass])
try:
    with check_accuracy(out / "accuracy"):
        pipe(**inputs)
except AccuracyError as error:
    print(error)
