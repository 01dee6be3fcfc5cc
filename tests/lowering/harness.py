"""Lowers plain functions of tensors, and runs many of them as one program, which costs one build."""

import dataclasses

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree

from accelshim.base.options import Options, env_switch
from accelshim.compiler import targets
from accelshim.compiler.aten import to_aten
from accelshim.compiler.lowering import lower
from accelshim.compiler.program import Output, Program
from accelshim.compiler.program.builder import Builder
from accelshim.compiler.targets.base import Context
from accelshim.devices import get_device
from accelshim.store.cache import Cache

CPU = get_device("cpu")
TARGETS = ("torch", "native", "stablehlo")
DEFAULTS = Options()
# XLA takes 50 ms to build a case, so by default it gets a seeded share of them. TEST_ALL_SAMPLES=1 gives it them all.
EVERYTHING = env_switch("TEST_ALL_SAMPLES")


def trace(function, tensors, options=DEFAULTS):
    """The ATen graph of `function(*tensors)`. Dynamo is left out: it would only hand over the same calls, slowly."""
    graph = torch.fx.Graph()
    inputs = tuple(graph.placeholder(f"x{number}") for number in range(len(tensors)))

    def flat(*args):
        return pytree.tree_leaves(function(*args))

    graph.output(graph.call_function(flat, inputs))
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
    fakes = [mode.from_tensor(tensor.detach()) for tensor in tensors]
    return to_aten(torch.fx._lazy_graph_module._LazyGraphModule({}, graph), fakes, options)


def copy(tensor):
    """With the same strides and offset."""
    memory = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().clone())
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def real(tensor):
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


@dataclasses.dataclass
class Lowered:
    """`expected` is eager's outputs, and then its inputs as it left them."""

    name: str
    tensors: list
    graph: torch.fx.GraphModule
    program: Program
    expected: list

    @property
    def calls(self):
        return [f"{op.attrs['op']}: {op.attrs['reason']}" for op in self.program.ops if op.kind == "call"]

    @property
    def overloads(self):
        return {node.target for node in self.graph.graph.nodes if node.op == "call_function"}


def lowered(function, *tensors, name="", options=DEFAULTS, device=CPU, swaps=None):
    """`swaps` replaces overloads in the graph, as a pass might."""
    graph = trace(function, tensors, options)
    for node in graph.graph.nodes if swaps else ():
        node.target = swaps.get(node.target, node.target)
    inputs = [copy(tensor) for tensor in tensors]
    expected = [real(x) for x in (*pytree.tree_leaves(function(*inputs)), *inputs)]
    return Lowered(name, list(tensors), graph, lower(graph, device, options), expected)


def load(target, program, device=CPU, **fields):
    context = Context(device, torch.device("cpu"), DEFAULTS, Cache(), **fields)
    target = targets.find(target)
    assert target.unavailable(context) is None
    return target.load(target.build(program, context), program, context)


def merged(programs):
    b, outputs, updates = Builder(), [], []
    for program in programs:
        new = {item.value.id: b.input(item.value.dtype, item.value.shape, item.strides) for item in program.inputs}
        for op in program.ops:
            types = [(result.dtype, result.shape) for result in op.results]
            results = b.append(op.kind, [new[operand.id] for operand in op.operands], op.attrs, types)
            new.update(zip([result.id for result in op.results], results, strict=True))
        outputs += [Output(new[value.id], strides) for value, strides in program.outputs]
        updates += [(new[target.id], new[value.id]) for target, value in program.updates]
    return b.finish(outputs, updates)


def run_together(target, cases, device=CPU):
    """For each case: its outputs, and then its inputs as the target left them."""
    executable = load(target, merged([case.program for case in cases]), device)
    assert not executable.fallbacks
    inputs = [[real(copy(tensor)) for tensor in case.tensors] for case in cases]
    outputs = iter(executable.run([tensor for group in inputs for tensor in group]))
    return [[next(outputs) for _ in case.program.outputs] + group for case, group in zip(cases, inputs, strict=True)]


# rtol and atol. Half precision gets two units in the last place, since a target need not round between ops.
TOLERANCES = {
    torch.float64: (1e-9, 1e-10),
    torch.float32: (2e-5, 2e-5),
    torch.float16: (2e-3, 2e-3),
    torch.bfloat16: (1.6e-2, 1.6e-2),
}


def compare(case, results):
    """A sum of large terms may cancel, so the absolute tolerance grows with the largest result."""
    for number, (result, expected) in enumerate(zip(results, case.expected, strict=True)):
        rtol, atol = TOLERANCES.get(expected.dtype, (0, 0))
        if (
            rtol
            and expected.numel()
            and any(op.kind in ("matmul", "conv", "reduce", "cumsum") for op in case.program.ops)
        ):
            atol *= max(1.0, expected.nan_to_num(0, 0, 0).abs().max().item() / 10)
        message = lambda text, number=number: f"{case.name}, result {number}: {text}"  # noqa: E731
        torch.testing.assert_close(result, expected, rtol=rtol, atol=atol, equal_nan=True, msg=message)


def mismatches(target, cases):
    """What is wrong with each case that does not match eager, as one text."""
    found = []
    for case, results in zip(cases, run_together(target, cases), strict=True):
        try:
            compare(case, results)
        except AssertionError as error:
            found.append(" ".join(str(error).split()))
    return "\n".join(found)


def check(target, function, *tensors, **keywords):
    case = lowered(function, *tensors, **keywords)
    compare(case, *run_together(target, [case], keywords.get("device", CPU)))
    return case
