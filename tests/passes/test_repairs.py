"""Graph repairs are chosen by the device record. The graphs run on the CPU, whatever the record says."""

import dataclasses

import pytest
import torch
from diffusers.models.embeddings import get_1d_rotary_pos_embed
from diffusers.models.transformers.transformer_qwenimage import apply_rotary_emb_qwen

from accelshim.devices import get_device
from tests.passes.graphs import assert_same, calls, compiled, optimized, tensors

aten = torch.ops.aten


def lacking(**fields):
    return dataclasses.replace(get_device("cpu"), **fields)


def touching(graph, *dtypes):
    """The ops, views apart, that read or give one of `dtypes`."""
    return {
        node.target
        for node in graph.graph.nodes
        if node.op == "call_function" and not getattr(node.target, "is_view", True)
        for value in (near.meta["val"] for near in (node, *node.all_input_nodes))
        if getattr(value, "dtype", None) in dtypes
    }


def needs_every_repair(x):
    a, b = x.chunk(2, -1)
    turns = torch.polar(torch.ones_like(a), (a.double() * 2).float())
    return torch.view_as_real(turns * b) + (torch.arange(2) * 3 + 1)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cpu", set()),
        ("cuda", set()),
        ("mps", {"narrow_float64"}),
        ("npu", {"narrow_float64", "narrow_int64", "complex_as_real"}),
        ("neuron", {"narrow_float64", "narrow_int64", "complex_as_real", "split_as_slices"}),
    ],
)
def test_a_device_gets_only_what_it_needs(name, expected):
    inputs = tensors((3, 8))
    graph, fired = optimized(needs_every_repair, inputs, device=get_device(name), fuse=False)
    assert set(fired) == expected
    untouched, _ = optimized(needs_every_repair, inputs, disable=["repairs", "fusions"])
    assert (graph.code == untouched.code) == (not expected)
    assert_same(graph(*inputs), needs_every_repair(*inputs))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "function",
    [lambda x: x.chunk(3, 1), lambda x: x.split([2, x.shape[1] - 2], 1), lambda x: x.split(4, -2)[1] + 1],
    ids=["uneven chunks", "sizes", "one piece"],
)
def test_splits_become_slices(function, dynamic):
    inputs = tensors((3, 7, 5))
    graph, fired = optimized(function, inputs, device=lacking(chunk_as_slices=True), dynamic=dynamic)
    assert fired == {"split_as_slices": 1}
    assert not calls(graph, aten.split.Tensor, aten.split_with_sizes.default)
    assert_same(graph(*inputs), function(*inputs), strides=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: get_1d_rotary_pos_embed(8, x[0], use_real=True, freqs_dtype=torch.float64),
        lambda x: x.double().max(-1).values.float(),
        lambda x: torch.cat(x.double().chunk(2)[::-1]).cumsum(0).float(),
        lambda x: x.double().masked_fill(x > 0, torch.finfo(torch.float64).min).softmax(-1).float(),
    ],
    ids=["flux tables", "several results", "lists", "a constant too large"],
)
def test_float64_is_narrowed(function):
    inputs = tensors((4, 6))
    graph, _ = optimized(function, inputs, device=lacking(float64=False), dynamic=True)
    assert not touching(graph, torch.float64)
    assert_same(graph(*inputs), function(*inputs))


def test_a_float64_output_is_narrowed_too():
    (x,) = tensors((4, 6))
    graph, _ = optimized(lambda x: x.double().exp(), [x], device=lacking(float64=False))
    assert_same(graph(x), x.exp())


def test_int64_is_only_stored_and_used_as_an_index():
    def function(x, position, cache):
        rows = (torch.arange(2) + position).clamp(max=3)
        cache.index_copy_(0, rows, x[:2])
        position.add_(2)
        return x.gather(1, rows[:, None]), (x > 0).sum(0) * 2, x.argmax(0) - 1, rows[:, None] >= torch.arange(4)

    def inputs():
        return [*tensors((4, 6)), torch.tensor(1), torch.zeros(4, 6)]

    graph, _ = optimized(function, inputs(), device=lacking(int64=False))
    lookups = {aten.gather.default, aten.index_copy.default, aten.index_put.default, aten.argmax.default}
    assert touching(graph, torch.int64) <= {*lookups, aten._to_copy.default, aten.copy_.default, aten.copy.default}
    ours, theirs = inputs(), inputs()
    assert_same(graph(*ours), function(*theirs))
    assert_same(ours, theirs)


def test_a_constant_past_int32_keeps_its_op_wide():
    ids = torch.arange(5)
    graph, _ = optimized(lambda ids: (ids + 1) * 2**40, [ids], device=lacking(int64=False))
    assert_same(graph(ids), (ids + 1) * 2**40)


@pytest.mark.parametrize(
    "function",
    [
        lambda z, x: (z * z.conj() + x - 2j).abs(),
        lambda z, x: (x / z).angle(),
        lambda z, x: torch.cat([*z.split([1, 3])[::-1], z[:1].expand(2, -1)]).t().reshape(-1) * 2,
        lambda z, x: torch.polar(x.abs(), x).sum(0).imag + (z.mT @ z).real,
        lambda z, x: torch.where(x > 0, (1j * x).exp(), torch.complex(x, -x))[torch.arange(2)],
        lambda z, x: x.to(torch.complex64) - z.to(torch.complex128),
    ],
    ids=["arithmetic", "division", "views", "polar", "choices", "casts"],
)
def test_no_kernel_sees_a_complex_number(function):
    parts, x = tensors((4, 6, 2), (4, 6))
    inputs = [torch.view_as_complex(parts), x]
    graph, _ = optimized(function, inputs, device=lacking(complex=False))
    assert not touching(graph, torch.complex64, torch.complex128)
    assert_same(graph(*inputs), function(*inputs))


def test_an_op_with_no_real_formula_stays_complex():
    def function(x):
        return (torch.fft.fft(torch.complex(x, x) * 2) * 3).abs()

    inputs = tensors((4, 6))
    graph, _ = optimized(function, inputs, device=lacking(complex=False))
    assert_same(graph(*inputs), function(*inputs))


def test_rope_is_still_fused_once_its_complex_numbers_are_gone():
    def function(x, turns):
        return apply_rotary_emb_qwen(x, turns, use_real=False)

    x, parts = tensors((2, 5, 3, 8), (5, 4, 2))
    inputs = [x, torch.view_as_complex(parts)]
    graph, fired = optimized(function, inputs, device=get_device("neuron"))
    assert fired["rope"] == 1
    assert not touching(graph, torch.complex64)
    assert_same(compiled(graph)(inputs), function(*inputs))
