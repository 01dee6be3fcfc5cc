"""The attention kernel that stock would run, or that the user chose, is the one that runs."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch._dynamo.exc import BackendCompilerFailed
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from transformers.integrations.sdpa_attention import repeat_kv

from accelshim._torch_private import inductor as private
from accelshim.compiler import fused_ops
from accelshim.compiler.passes import expand_fused
from accelshim.devices import get_device
from tests.passes.graphs import optimized, tensors
from tests.targets.support import agree, compiled

SDPA = torch.ops.aten.scaled_dot_product_attention.default
MATH, FLASH = "aten::_scaled_dot_product_attention_math", "aten::_scaled_dot_product_flash_attention_for_cpu"


@pytest.fixture
def received(monkeypatch):
    """The graphs and settings that Inductor is given. They run as they are."""
    found = []

    def compile_fx(graph, inputs, config_patches):
        found.append((graph, config_patches))
        return graph

    monkeypatch.setattr(private, "compile_fx", compile_fx)
    return found


def attention_calls(graph):
    return [node for node in graph.graph.nodes if node.op == "call_function" and "attention" in str(node.target)]


def kernels_run(function, *inputs):
    with torch.profiler.profile() as profile:
        function(*inputs)
    return [event.name for event in profile.events() if event.name in (MATH, FLASH)]


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize(("device", "folds"), [("cuda", False), ("xpu", False), ("npu", False), ("cpu", True)])
def test_repeated_heads_are_folded_only_where_sdpa_stays_fast(device, folds, masked):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, repeat_kv(k, 3), repeat_kv(v, 3), mask if masked else None)

    inputs = tensors((2, 6, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8), (2, 1, 5, 7))
    graph, fired = optimized(attend, inputs, device=get_device(device))
    expand_fused(graph)
    (call,) = attention_calls(graph)
    assert (call.target, call.args[1].meta["val"].shape[1]) == (SDPA, 2 if folds else 6)
    assert call.kwargs["enable_gqa"] == folds == bool(fired)
    agree(graph(*inputs), attend(*inputs))


def math_then_default(q):
    with sdpa_kernel(SDPBackend.MATH):
        q = F.scaled_dot_product_attention(q, q, q)
    return F.scaled_dot_product_attention(q, q, q)


def diffusers_math(q):
    return dispatch_attention_fn(q, q, q, backend="_native_math")


@pytest.mark.parametrize("target", ["native", "torch"])
@pytest.mark.parametrize("function", [math_then_default, diffusers_math])
def test_a_kernel_chosen_inside_the_forward_runs(function, target):
    (q,) = tensors((2, 3, 5, 8))
    ours, before = compiled(function, target), fused_ops.sdpa_backends()
    agree(ours(q), function(q))
    assert kernels_run(ours, q) == [name for name in kernels_run(function, q) if name == MATH or target == "torch"]
    assert fused_ops.sdpa_backends() == before


@pytest.mark.parametrize("target", ["native", "torch"])
def test_a_kernel_chosen_around_the_call_runs(target):
    (q,) = tensors((2, 3, 5, 8))
    ours, before = compiled(lambda q: F.scaled_dot_product_attention(q, q, q), target), fused_ops.sdpa_backends()
    with sdpa_kernel(SDPBackend.MATH):
        ours(q)
        assert kernels_run(ours, q) == [MATH]
    assert fused_ops.sdpa_backends() == before


def test_inductor_receives_the_chosen_kernel(received):
    def kernels(graph):
        names = [str(node.target) for node in make_fx(graph)(q).graph.nodes]
        return [name for name in names if "attention" in name or "softmax" in name]

    (q,) = tensors((2, 3, 5, 8))
    agree(compiled(math_then_default, "inductor")(q), math_then_default(q))
    ((graph, _),) = received
    assert kernels(graph) == kernels(math_then_default)
    assert len(set(kernels(graph))) == 2


@pytest.mark.parametrize("around", [contextlib.nullcontext, lambda: sdpa_kernel([SDPBackend.MATH])])
def test_off_the_cpu_a_choice_keeps_its_priority(around):
    order = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]

    def attend(q):
        with sdpa_kernel(order, set_priority=True):
            first = F.scaled_dot_product_attention(q, q, q)
        return F.scaled_dot_product_attention(first, q, q)

    everything = [getattr(SDPBackend, name) for name in fused_ops.sdpa_backends().split()]
    with sdpa_kernel(everything, set_priority=True), around():  # the first puts the priorities back
        graph, _ = optimized(attend, [torch.empty(2, 3, 5, 8, device="meta")], device=get_device("cuda"))
    chosen, plain = (node for node in graph.graph.nodes if node.op == "call_function")
    assert (chosen.target, chosen.args[-1]) == (fused_ops.chosen_sdpa, "MATH FLASH_ATTENTION")
    assert plain.target is fused_ops.attention


def test_a_failed_trace_leaves_the_choice_as_it_was():
    def fails(q):
        with sdpa_kernel(SDPBackend.MATH):
            return torch.cond(q.sum() > 0, torch.sin, torch.cos, (q,))

    before = fused_ops.sdpa_backends()
    with pytest.raises(BackendCompilerFailed, match="higher-order"):
        compiled(fails)(torch.ones(2))
    assert fused_ops.sdpa_backends() == before


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("lse", [False, True])
def test_flex_attention_reaches_inductor_whole_where_it_has_a_kernel(lse, autocast, received):
    query, key, slopes = tensors((2, 4, 9, 8), (2, 2, 11, 8), (4,))
    mask = create_block_mask(lambda b, h, q, k: k <= q, 2, None, 9, 11, "cpu")

    def attend(query, key):
        options = {"enable_gqa": True, "return_aux": AuxRequest(lse=True) if lse else None}
        return flex_attention(query * 2, key, key, lambda s, b, h, q, k: s + slopes[h] * (k - q), mask, **options)

    with torch.autocast("cpu", enabled=autocast):
        agree(compiled(attend, "inductor")(query, key), attend(query, key), 2e-2 if autocast else 2e-5)
    ((graph, _),) = received
    has_kernel = not lse and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    assert [str(call.target) for call in attention_calls(graph)] == ["flex_attention"] * has_kernel
    shapes = {getattr(node.meta["val"], "shape", None) for node in graph.graph.nodes if "val" in node.meta}
    assert ((2, 4, 9, 11) in shapes) != has_kernel


def test_inductor_rounds_as_eager_only_in_a_graph_that_decides(received):
    for function in (lambda x: (x * 8).isinf(), lambda x: x * 8 + 1):
        compiled(function, "inductor")(torch.ones(2).half())
    assert [settings.get("emulate_precision_casts") for _, settings in received] == [True, None]
