"""Traces a plain function, runs the passes on it, and compares what comes out with eager."""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils import _pytree as pytree

from accelshim.base.options import Options
from accelshim.compiler import targets
from accelshim.compiler.aten import to_aten
from accelshim.compiler.lowering import lower
from accelshim.compiler.passes import run_passes
from accelshim.compiler.targets.base import Context
from accelshim.devices import get_device
from accelshim.store.cache import Cache

CPU = get_device("cpu")


def tensors(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def optimized(function, inputs, *, device=CPU, dynamic=False, fuse=True, **options):
    """The graph after the passes, and what fired. With `dynamic`, all but the last dimension are symbolic."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)

    def fake(x):
        kinds = [DimDynamic.DUCK if dynamic and i < x.dim() - 1 else DimDynamic.STATIC for i in range(x.dim())]
        return mode.from_tensor(x, symbolic_context=StatelessSymbolicContext(dynamic_sizes=kinds))

    def flat(*args):
        return pytree.tree_leaves(function(*args))

    # As in Dynamo's graphs, each symbolic size is an argument too. Here it gets its value as a default.
    fakes = [*map(fake, inputs)]
    sizes = [*{str(n): n for x in fakes for n in x.shape if isinstance(n, torch.SymInt)}.values()]
    graph, settings = torch.fx.Graph(), Options(**options)
    arguments = [graph.placeholder(f"x{i}") for i in range(len(fakes) + len(sizes))]
    graph.output(graph.call_function(flat, tuple(arguments[: len(fakes)])))
    traced = to_aten(torch.fx.GraphModule({}, graph), fakes + sizes, settings)
    for node, size in zip(traced.graph.find_nodes(op="placeholder")[len(fakes) :], sizes, strict=True):
        node.args = (size.node.hint,)
    return traced, run_passes(traced, device, settings, fuse=fuse)


def calls(graph, *ops):
    return sum(node.target in ops for node in graph.graph.nodes)


def compiled(graph):
    """`graph` lowered with no fallback, as a function of a list of tensors."""
    program = lower(graph, CPU, Options())
    assert not [op.attrs["op"] for op in program.ops if op.kind == "call"]
    target, context = targets.find("torch"), Context(CPU, torch.device("cpu"), Options(), Cache())
    executable = target.load(target.build(program, context), program, context)
    return lambda inputs: executable.run([torch.view_as_real(x) if x.is_complex() else x for x in inputs])


def assert_same(results, expected, *, strides=False):
    """A fused op rounds once where eager rounds after each step, so bfloat16 gets two units of the largest value."""
    for ours, theirs in zip(pytree.tree_leaves(results), pytree.tree_leaves(expected), strict=True):
        half = any(leaf.dtype == torch.bfloat16 for leaf in pytree.tree_leaves(expected))
        tolerance = {"rtol": 0, "atol": theirs.abs().max().item() / 64} if half else {}
        torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerance)
        if strides:
            assert all(n == 1 or a == b for n, a, b in zip(ours.shape, ours.stride(), theirs.stride(), strict=True))
