"""One trace serves every size, from a region's first call on."""

import copy
import dataclasses
import itertools

import pytest
import torch
import torch.nn.functional as F
import transformers
from diffusers import ModelMixin, UNet2DModel
from torch import nn

from accelshim import enable_accel
from accelshim.base.errors import CompileError
from accelshim.base.ledger import Ledger
from accelshim.base.options import Options
from accelshim.compiler.backend import Compiler
from accelshim.compiler.capture import dynamo
from accelshim.dispatch.dispatcher import Call, Dispatcher
from accelshim.dispatch.model_state import ModelState
from tests.core.twins import error, report

OPTIONS = {"strict": True, "target": "torch", "disable": ["warm_start"]}
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32, "vocab_size": 50}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad(), torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield


class Block(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.first, self.second, self.then = nn.Linear(8, 8), nn.Linear(8, 8), then

    def forward(self, x, *rest):
        return self.then(self.second(self.first(x)), *rest)


class Host(ModelMixin):
    def __init__(self, then):
        super().__init__()
        self.blocks = nn.ModuleList([Block(then)])

    def forward(self, *args):
        return self.blocks[0](*args)


def traces(then, calls):
    """How many the calls have needed after each one. Each is compiled, and gives eager's answer."""
    model, counts = enable_accel(Host(then), **OPTIONS), []
    for args in calls:
        torch.testing.assert_close(model(*args), model.blocks[0].forward(*args))
        counts.append(report(model)["traces"])
    assert (report(model)["compiled_calls"], report(model)["eager_calls"]) == (len(counts), 0)
    return counts


def test_sizes_that_are_equal_by_chance_stay_apart():
    def then(x, other):
        return x.flatten(1, 2) + other.sum()

    sizes = [(8, 8, 8, 8), (2, 3, 5, 7), (8, 2, 2, 64), (3, 64, 8, 2)]
    assert traces(then, [(torch.randn(*shape, 8), torch.randn(count)) for *shape, count in sizes]) == [1] * 4


def test_a_stride_that_equals_a_size_by_chance_stays_apart():
    calls = [(torch.randn(2, rows, 8), torch.randn(rows, room)[:, :8]) for rows, room in [(16, 16), (5, 16), (16, 9)]]
    assert traces(torch.add, calls) == [1, 1, 1]


@pytest.mark.parametrize("first", [0, 1, 64])
def test_no_storage_offset_costs_a_trace(first):
    memory = torch.randn(200)
    calls = [(memory[start:][:64].view(2, 4, 8), memory[start:][:8]) for start in (first, 0, 1, 64, 4)]
    assert traces(torch.add, calls) == [1] * 5


def test_the_stride_of_a_size_of_one_costs_a_trace_only_if_it_is_read():
    table = torch.randn(1, 6, 8)
    calls = [(torch.randn(2, length, 8), table[:, :length]) for length in (6, 3, 4)]
    assert traces(torch.add, calls) == [1, 1, 1]
    assert traces(lambda x, other: x + other * other.stride(0), calls) == [1, 2, 2]


def test_a_size_of_one_has_its_own_trace_and_leaves_ints_constant():
    calls = [(torch.randn(batch, 8), torch.randn(batch), count) for batch, count in [(1, 2), (2, 2), (5, 2), (1, 2)]]
    assert traces(lambda x, other, count: x * count + other[:, None], calls) == [1, 2, 2, 2]
    assert traces(lambda x, other, count: x * count + other[:, None], [*calls, (*calls[1][:2], 3)])[-1] == 3


def test_an_int_is_a_constant_until_it_changes_and_a_shape_is_none():
    x = torch.randn(2, 3, 8)
    assert traces(torch.mul, [(x, count) for count in (3, 3, 4, 5)]) == [1, 1, 2, 2]
    assert traces(F.interpolate, [(x, torch.Size([length])) for length in (11, 5, 30)]) == [1, 1, 1]


def test_a_branch_on_a_size_is_a_guard():
    calls = [(torch.randn(2, length, 8),) for length in (3, 5, 6, 40, 2)]
    assert traces(lambda x: x.sin() if x.shape[1] > 5 else x.cos(), calls) == [1, 1, 2, 2, 2]


def test_the_order_of_a_resizing_does_not_depend_on_the_first_call():
    def last_of(*heights):
        torch.manual_seed(0)
        model = enable_accel(Host(lambda x: F.interpolate(x, (9, 5), mode="bilinear")), **OPTIONS)
        return [model(torch.arange(48.0 * height).sin().view(2, 3, height, 8)) for height in heights][-1]

    assert torch.equal(last_of(4, 20), last_of(20))


def test_what_fails_with_symbols_is_traced_for_each_size_with_its_floats_still_variable(monkeypatch):
    def capture(module, args, kwargs, variables, entry, original=dynamo.capture):
        if variables.tensors:
            raise CompileError("it takes no symbols")
        return original(module, args, kwargs, variables, entry)

    monkeypatch.setattr(dynamo, "capture", capture)
    calls = [(torch.randn(rows, 8), scale) for rows, scale in [(2, 0.5), (2, 0.25), (2, 0.75), (3, 0.1)]]
    assert traces(torch.mul, calls) == [1, 2, 2, 3]


def dispatcher(*varying, target="torch", **keywords):
    options = Options(target=target, disable=("warm_start",))
    return Dispatcher("block", ModelState(Compiler(options, Ledger("block")), "block"), varying, **keywords)


def test_a_width_that_meets_a_weight_is_a_constant():
    program = dispatcher().find(Call(Block(torch.add), (torch.randn(8, 8, 8), torch.randn(8)), {})).compiled.program
    assert [
        [type(size) is int for size in item.value.shape] for item in program.inputs if len(item.value.shape) == 3
    ] == [[False, False, True]]
    assert [item.value.shape for item in program.inputs if len(item.value.shape) == 1] == [(8,)] * 3


def test_a_width_that_is_split_is_a_constant_and_batch_sizes_that_divide_are_one():
    def then(x, modulation, mask):
        shift, scale = modulation[:, None].chunk(2, -1)
        return (x * scale + shift) * mask.repeat_interleave(8, 0).view(x.shape[0], -1, x.shape[1]).mT

    args = torch.randn(3, 5, 8), torch.randn(3, 16), torch.randn(3, 5)
    program = dispatcher().find(Call(Block(then), args, {})).compiled.program
    assert len({size for item in program.inputs for size in item.value.shape if type(size) is not int}) == 2
    assert traces(then, [args, (torch.randn(4, 9, 8), torch.randn(4, 16), torch.randn(4, 9))]) == [1, 1]


def test_varying_adds_ints_to_the_sizes():
    found, block = dispatcher(r"L\['args'\]\[1\]"), Block(torch.mul)
    matches = [found.find(Call(block, (torch.randn(rows, 8), count), {})) for rows, count in [(2, 7), (5, 9)]]
    assert matches[0].trace is matches[1].trace


@pytest.mark.parametrize("symbolic", [False, True])
def test_a_device_that_builds_for_each_shape_gets_symbols_only_on_request(monkeypatch, symbolic):
    found, block = dispatcher(symbolic=symbolic), Block(torch.sin)
    target, context = found.state.compiler.target(torch.device("cpu"))
    context = dataclasses.replace(context, device=dataclasses.replace(context.device, static_shapes=True))
    monkeypatch.setattr(found.state.compiler, "target", lambda place: (target, context))
    assert len({found.find(Call(block, (torch.randn(rows, 8),), {})).trace for rows in (2, 3, 4)}) == (
        1 if symbolic else 3
    )


@pytest.mark.parametrize("kind", ["bert", "deberta-v2"])
def test_an_encoder_whose_forward_is_called_directly_needs_one_trace_for_all_lengths(kind):
    """As `SentenceTransformer.encode` calls it. The first call is at the model's limit, which is also its width."""
    relative = {"relative_attention": True, "position_buckets": 4, "pos_att_type": ["p2c", "c2p"]}
    config = transformers.AutoConfig.for_model(
        kind, **SMALL, max_position_embeddings=16, **(relative if kind != "bert" else {})
    )
    twin = transformers.AutoModel.from_config(config).eval()
    model, work = enable_accel(copy.deepcopy(twin), strict=True), set()
    for batch, length in zip(itertools.cycle([2, 5, 3]), [16, *range(2, 17)]):
        ids = torch.randint(1, 50, (batch, length))
        inputs = {"input_ids": ids, "attention_mask": (torch.arange(ids.numel()).view_as(ids) != length - 1).long()}
        assert error(model.forward(**inputs)[0], twin(**inputs)[0]) < 1e-4
        work.add((report(model)["traces"], report(model)["builds"]))
    assert len(work) == 1 and report(model)["compiled_calls"] >= 16 * 3 and not report(model)["eager_calls"]


def test_a_unet_needs_one_trace_for_all_image_and_batch_sizes():
    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["UpBlock2D"] * 2}
    twin = UNet2DModel(block_out_channels=(8, 8), norm_num_groups=2, layers_per_block=1, **blocks).eval()
    model, counts = enable_accel(copy.deepcopy(twin), **OPTIONS), set()
    for batch, height, width in [(3, 8, 8), (2, 4, 12), (5, 16, 6), (4, 4, 4)]:
        x = torch.randn(batch, 3, height, width)
        assert error(model(x, 5).sample, twin(x, 5).sample) < 1e-4
        counts.add(report(model)["traces"])
    assert len(counts) == 1 and report(model)["compiled_calls"] and not report(model)["eager_calls"]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_quick_rules_for_norms_give_the_layouts_of_eager(layout):
    class Norms(nn.Sequential):
        def forward(self, x):
            return self[0](x), self[1](x)

    norms, x = Norms(nn.GroupNorm(2, 4), nn.LayerNorm(5)), torch.randn(2, 4, 3, 5).contiguous(memory_format=layout)
    match = dispatcher().find(Call(norms, (x,), {}))
    outputs = match.compiled.run(match.compiled.loaded(match.inputs, "norms"), match.inputs)
    torch.testing.assert_close(tuple(outputs), norms(x), check_stride=True)
