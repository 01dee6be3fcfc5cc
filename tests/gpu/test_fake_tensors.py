"""With a CUDA build of torch and no GPU: each region's graph, on fake `cuda:0` tensors, up to where Inductor starts."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils import _pytree as pytree

from accelshim import disable_accel, enable_accel
from accelshim.adapters.weights import library_kernel
from accelshim.base.ledger import Ledger
from accelshim.base.options import Options
from accelshim.compiler.backend import Compiler
from accelshim.compiler.capture import dynamo
from accelshim.compiler.capture.variables import Variables
from accelshim.compiler.targets.inductor import InductorTarget, private
from accelshim.dispatch.intercept import handler_of
from accelshim.dispatch.region import Region
from benchmarks.gpu_rows import TINY
from benchmarks.workloads import Case

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this torch is not a CUDA build")
GPU = torch.device("cuda:0")


def regions_of(model):
    enable_accel(model, target="torch")
    found = {module: name for name, module in model.named_modules() if handler_of(module, Region)}
    disable_accel(model)
    return found


def region_calls(case, regions):
    """One call of each class of region, with the model and its inputs made fake."""

    def fake(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=GPU)

    calls = {}
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in case.model.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                module._parameters[name] = fake(weight)
            for name, buffer in list(module.named_buffers(recurse=False)):
                module._buffers[name] = fake(buffer)
        record = lambda *call: calls.setdefault(type(call[0]), call) and None  # noqa: E731
        hooks = [module.register_forward_pre_hook(record, with_kwargs=True) for module in regions]
        Case(case.model, pytree.tree_map_only(torch.Tensor, fake, case.inputs)).step()
    for hook in hooks:
        hook.remove()
    return list(calls.values())


@pytest.mark.parametrize("row", TINY)
@torch.no_grad()
def test_capture_and_the_passes(row, monkeypatch):
    graphs = []
    monkeypatch.setattr(InductorTarget, "unavailable", lambda *_: None)
    monkeypatch.setattr(library_kernel, "is_plain", lambda weight: True)  # a fake tensor is of a subclass
    monkeypatch.setattr(private, "build", lambda graph, *_: graphs.append(graph))
    case = TINY[row]().to(torch.bfloat16)
    if row == "generate":
        case.inputs = {"input_ids": case.inputs["input_ids"], "use_cache": False}
    regions, compiler = regions_of(case.model), Compiler(Options(strict=True), Ledger())
    calls = region_calls(case, regions)
    for module, args, kwargs in calls:
        with dynamo.tracing():
            captured = dynamo.capture(module, args, kwargs, Variables())
            assert compiler.compile(captured.graph, captured.example_inputs, regions[module]).place == GPU
            assert not captured.guards().unvouched
    assert compiler.ledger.target == "inductor" and len(graphs) == len(calls) > 1

    nodes = [node for graph in graphs for node in graph.graph.nodes if node.op == "call_function"]
    values = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    assert {value.device for value in values if torch.is_tensor(value) and value.dim()} == {GPU}
    names = {str(node.target) for node in nodes}
    assert any("attention" in name for name in names)
    assert not [name for name in names if "accelshim" in name or "cpu" in name or "_local_scalar" in name]
