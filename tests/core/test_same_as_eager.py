"""What a call can show beside its values: shared memory, random streams, torch's switches, and Ctrl-C."""

import collections
import enum
import functools
import gc
import os
import random
import signal
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo import mutation_guard
from torch.fx.experimental.sym_node import SymNode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from accelshim import AccelWarning, enable_accel, export, warmup
from accelshim.api.torch_compile import backend
from accelshim.compiler.backend import Compiler
from accelshim.compiler.capture import dynamo
from accelshim.dispatch import torch_state
from accelshim.dispatch.guard_checker import GuardChecker, GuardFunction
from tests.core.edits import Host
from tests.core.twins import Twins, report, step
from tests.releases import needs, older_than

X = torch.linspace(-1, 1, 16).view(2, 8)


class Block(nn.Linear):
    """Computes `function(self, *args)`."""

    def __init__(self, function, **attributes):
        super().__init__(8, 8)
        vars(self).update(attributes, function=function)

    def linear(self, x):
        return super().forward(x)

    def forward(self, *args):
        return self.function(self, *args)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def enable(tmp_path):
    defaults = {"strict": True, "target": "torch", "cache_dir": tmp_path}
    return lambda *blocks, **options: enable_accel(Host(*blocks), **{**defaults, **options})


def agree(model, *args, calls=1):
    for _ in range(calls):
        before = report(model)["compiled_calls"]
        torch.testing.assert_close(model(*args), [block.forward(*args) for block in model.blocks.values()])
        assert report(model)["compiled_calls"] == before + len(model.blocks)


def notes(model):
    return " ".join(note["reason"] for note in report(model)["notes"])


def scaled_by(factor):
    return lambda x: x * factor


@pytest.mark.parametrize(
    "acts",
    [
        pytest.param(
            (torch.Tensor.relu, torch.tanh, torch.Tensor.tanh, torch.Tensor.__neg__, torch.Tensor.__abs__),
            marks=needs("torch", "2.13", "Dynamo cannot call an unbound tensor method that an attribute holds"),
        ),
        (torch.ops.aten.relu, torch.ops.aten.tanh, torch.ops.aten.sin.default, torch.ops.aten.cos.default),
        (nn.functional.silu, nn.functional.mish, scaled_by(2), scaled_by(3), abs),
        (functools.partial(torch.mul, other=2), functools.partial(torch.add, other=2)),
    ],
)
def test_blocks_that_differ_in_a_function_do_not_share_a_program(enable, acts):
    agree(enable(*(Block(lambda self, x: self._act(self.linear(x)), _act=act) for act in acts)), X)


def test_blocks_that_differ_in_numbers_and_names_that_they_do_not_use_share_one(enable):
    def function(self, x, cache=None):
        return self.linear(x) if cache is None else cache[self.layer_idx]

    model = enable(*(Block(function, layer_idx=i, name=f"layer {i}", _loaded=bool(i)) for i in range(3)))
    for count in range(6):
        model.blocks.b0.calls = count
        agree(model, X)
    assert report(model)["traces"] == 1


def test_a_flag_counts_even_if_it_is_not_read(enable):
    agree(model := enable(Block(Block.linear, fused=False)), X, calls=4)
    model.blocks.b0.fused = True
    agree(model, X)
    assert "fused changed on this module" in notes(model)


@torch.compiler.allow_in_graph
def marked(x):
    return x * 2


def test_a_function_that_is_allowed_in_the_graph_is_shared_and_stored(enable):
    for traces in (1, 0):
        agree(model := enable(*(Block(lambda self, x: marked(x)) for _ in range(2))), X, calls=2)
        assert report(model)["traces"] == traces


class Mode(enum.StrEnum):
    A, B = "a", "b"


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


@pytest.mark.parametrize(
    "keys", [(nn.Linear, nn.Conv2d), (Mode.A, Mode.B), (Level.LOW, Level.HIGH), ((int, 1), (str, 1))]
)
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_tables_keyed_by_classes_and_enums(enable, keys, kind):
    def function(self, x):
        found = self.table[first] + self.table.get(second, 0) + self.table.get(type(self), 0)
        return x * found * (1 + (first in self.chosen) + (type(x) in self.table) + (Mode("b") in self.table))

    first, second = keys
    for _ in range(2):
        agree(model := enable(block := Block(function, table=kind({first: 2}), chosen={second})), X, calls=4)
    assert report(model)["traces"] == 0, notes(model)
    for change in (lambda: block.table.update({second: 3}), lambda: block.chosen.add(first)):
        change()
        agree(model, X)


def test_the_whole_environment(enable, monkeypatch):
    model = enable(Block(lambda self, x: x * len(os.environ) + ("SOME_SWITCH" in os.environ)))
    agree(model, X, calls=4)
    monkeypatch.setenv("SOME_OTHER_SWITCH", "1")
    agree(model, X)
    monkeypatch.delenv("SOME_OTHER_SWITCH")
    monkeypatch.setenv("SOME_SWITCH", "1")
    agree(model, X)


def test_a_cached_tensor_is_the_one_that_the_cache_holds(enable):
    noise = functools.cache(lambda count, dtype: torch.rand(count, dtype=dtype))
    agree(model := enable(Block(lambda self, x: x + noise(8, dtype=x.dtype))), X, calls=4)
    noise.cache_clear()
    agree(model, X)
    assert report(model)["traces"] == 1


def test_a_branch_on_requires_grad(enable):
    agree(model := enable(Block(lambda self, x: x * (2 if self.weight.requires_grad else 3))), X, calls=4)
    agree(model.requires_grad_(False), X)


def test_a_use_of_torch_compile_in_between_costs_no_trace(enable, monkeypatch):
    def model():
        block = Block(lambda self, x: self.layers[:1][0](x))
        block.layers = nn.ModuleList([nn.Tanh(), nn.ReLU()])
        return enable(block)

    monkeypatch.setattr(nn.Module, "__init__", mutation_guard.unpatched_nn_module_init)
    monkeypatch.setattr(nn.Module, "__setstate__", nn.Module.__setstate__)
    monkeypatch.setattr(nn.Module, "___needs_generation_tag_patch", True, raising=False)
    agree(first := model(), X, calls=4)
    torch.compile(torch.sin, backend="eager")(X)
    assert nn.Module.__init__ is not mutation_guard.unpatched_nn_module_init or not older_than("torch", "2.14")
    agree(first, X), agree(second := model(), X)
    assert (report(first)["traces"], report(second)["traces"]) == (1, 0)


WATCHED_CHANGES = {
    "an attribute": lambda block, patch: setattr(block.norm, "eps", 0.5),
    "a weight": lambda block, patch: setattr(block, "weight", nn.Parameter(torch.randn(8, 8))),
    "a weight's layout": lambda block, patch: setattr(block.weight, "data", torch.randn(8, 8).T),
    "a hook": lambda block, patch: block.norm.register_forward_hook(lambda module, args, out: -out),
    "a class": lambda block, patch: setattr(block.act, "__class__", nn.Tanh),
    "a dict": lambda block, patch: setattr(block.norm, "__dict__", {**vars(block.norm), "eps": 0.5}),
    "a list": lambda block, patch: block.scales.append(3),
    "an item": lambda block, patch: block.scales.__setitem__(0, 3),
    "a library's method": lambda block, patch: patch.setattr(nn.SiLU, "forward", lambda self, x: x),
    "a library's code": lambda block, patch: patch.setattr(
        nn.SiLU.forward, "__code__", (lambda self, input: input).__code__
    ),
    "a library's function": lambda block, patch: patch.setattr(nn.functional, "silu", lambda x, inplace: x),
    "the builtin behind it": lambda block, patch: patch.setattr(torch, "group_norm", lambda x, *rest: x.cos()),
}


@pytest.mark.parametrize("name", WATCHED_CHANGES)
def test_a_change_after_many_calls_takes_effect(enable, monkeypatch, name):
    block = Block(lambda self, x: self.act(self.norm(self.linear(x))) * sum(self.scales), scales=[2])
    block.norm, block.act = nn.GroupNorm(2, 8), nn.SiLU()
    agree(model := enable(block), X, calls=5)
    before = block.forward(X)
    WATCHED_CHANGES[name](block, monkeypatch)
    agree(model, X)
    assert not torch.allclose(before, block.forward(X))


def test_a_stock_model_is_soon_only_watched_and_its_old_weights_are_freed(monkeypatch):
    twins, evaluated = Twins.of_model(target="torch"), []
    for _ in range(3):
        twins.check()
    monkeypatch.setattr(GuardChecker, "watch", lambda *args: evaluated.append(["a new watch"]))
    original = GuardFunction.__call__

    def counted(self, module, args, kwargs):
        evaluated.append([] if args or kwargs else self.exprs)
        return original(self, module, args, kwargs)

    monkeypatch.setattr(GuardFunction, "__call__", counted)
    step(twins.ours)
    assert evaluated and not any(evaluated)
    block = twins.ours.transformer_blocks[0]
    old = [weakref.ref(weight) for weight in (block.attn1.to_q.weight, block.attn1.to_k.weight)]
    block.attn1.to_q, block.attn1.to_k.weight = nn.Linear(16, 16), nn.Parameter(torch.ones(16, 16))
    gc.collect()
    assert [ref() for ref in old] == [None, None]


VIEWS = {
    "overlapping": lambda y: (y[:, :5], y[:, 3:]),
    "before the whole": lambda y: (y[1], y),
    "chunks": lambda y: y.T.chunk(2),
    "of a transposed result": lambda y: (y.T * 2).unbind(1),
    "expanded": lambda y: (y[0], y[:1].expand(3, 8)),
    "written to": lambda y: (y[:, 1::2].mul_(2), y[1]),
    "another dtype": lambda y: (y[0], y[:, 2:].view(torch.int32)),
}


@pytest.mark.parametrize(
    ("name", "target"), [*((name, "torch") for name in VIEWS), ("of a transposed result", "native")]
)
def test_views_of_one_result_stay_views(enable, name, target):
    block = Block(lambda self, x: VIEWS[name](x * 3 + 1))
    model = enable(block, target=target, **({"cache_dir": None} if target == "native" else {}))
    for x in (X, torch.cat([X, -X])[:2], torch.cat([X, -X])[:3]):
        ours, eager = model(x)[0], block.forward(x)
        assert [(v.stride(), v.storage_offset()) for v in ours] == [(v.stride(), v.storage_offset()) for v in eager]
        assert len({view.untyped_storage().data_ptr() for view in ours}) == 1
        ours[0].add_(1), eager[0].add_(1)
        torch.testing.assert_close(ours, eager)
    assert report(model)["compiled_calls"] == 3


def test_a_view_of_an_input_belongs_to_that_input(enable):
    model = enable(Block(lambda self, a, b: (a + 1, b[1:])))
    agree(model, X[0], X[1])
    agree(model, X[0].clone(), X[1] * 5)


def shifted_add(self, a, b):
    return a.add_(1) + b


@pytest.mark.parametrize(
    "slices", [(np.s_[:4], np.s_[1:5]), (np.s_[3:7], np.s_[:4]), (np.s_[6:10], np.s_[::3]), (np.s_[:4], np.s_[:4])]
)
def test_inputs_overlap_whatever_their_storage(enable, slices):
    def call(function):
        array = np.arange(10, dtype="float32")
        return function(*(torch.from_numpy(array[part]) for part in slices)), array

    model = enable(block := Block(shifted_add), strict=False)
    with pytest.warns(AccelWarning, match="shares memory"):
        torch.testing.assert_close(call(lambda *args: model(*args)[0]), call(block.forward))


def test_inputs_that_lie_side_by_side_are_compiled(enable):
    ours, eager = X.clone(), X.clone()
    model = enable(block := Block(shifted_add))
    torch.testing.assert_close((model(*ours)[0], ours), (block.forward(*eager), eager))
    assert report(model)["compiled_calls"] == 1


def test_a_branch_on_a_numpy_bool_compiles_and_follows_it(enable):
    model = enable(block := Block(lambda self, x: x * self.flag + 1 if self.flag else x - 1))
    for block.flag in (np.log2(8) > 1, np.False_, True, np.True_):
        torch.testing.assert_close(model(X)[0], block.forward(X))
    assert report(model)["compiled_calls"] >= 4 and not report(model)["eager_calls"]


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.from_numpy(np.random.rand(8)).float(),
        lambda: torch.as_tensor(np.random.normal(size=8)),
        lambda: random.random(),
        lambda: random.randint(0, 10**6),
    ],
)
def test_numpys_and_pythons_generators_give_their_own_numbers(enable, draw):
    def three_calls(function):
        np.random.seed(1), random.seed(1), torch.manual_seed(1)
        return [function(X) for _ in range(3)], np.random.rand(), random.random(), torch.rand(1)

    model = enable(block := Block(lambda self, x: x + draw()), strict=False)
    with pytest.warns(AccelWarning, match="random number generator|marked as skipped"):
        torch.testing.assert_close(three_calls(lambda x: model(x)[0]), three_calls(block.forward))


def drawn_beside(work):
    """What another thread draws before, during and after `work`."""
    drawn, done = [], threading.Event()

    def draw():
        while not done.wait(0.002):
            drawn.append(torch.rand((), dtype=torch.float64).item())

    torch.manual_seed(0)
    (thread := threading.Thread(target=draw)).start()
    try:
        work()
    finally:
        done.set()
        thread.join()
    assert drawn
    return drawn + [torch.rand((), dtype=torch.float64).item() for _ in drawn]


def test_a_trace_leaves_another_threads_random_numbers_alone(enable):
    model = enable(*(Block(lambda self, x, act=act: act(x)) for act in (torch.sin, torch.cos, torch.tanh)))
    drawn = drawn_beside(lambda: model(X))
    torch.manual_seed(0)
    assert drawn == [torch.rand((), dtype=torch.float64).item() for _ in drawn]


class Noisy(Host):
    def forward(self, x):
        time.sleep(0.02)
        return super().forward(x + torch.randn_like(x))


@pytest.mark.parametrize("prepare", [lambda model, path: warmup(model, x=X), functools.partial(export, x=X)])
def test_a_warm_up_neither_draws_nor_repeats_the_callers_numbers(tmp_path, prepare):
    model, state = enable_accel(Noisy(Block(Block.linear)), target="torch"), torch.get_rng_state()
    prepare(model, tmp_path / "package")
    assert torch.equal(state, torch.get_rng_state())
    drawn = drawn_beside(lambda: prepare(model, tmp_path / "package"))
    assert len(set(drawn)) == len(drawn)


def attend(self, x):
    return scaled_dot_product_attention(*[x.view(1, 1, 2, 8)] * 3)


@pytest.mark.parametrize("kernel", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
def test_an_outer_choice_of_attention_kernel_is_noticed(enable, kernel):
    agree(model := enable(Block(attend)), X)
    with sdpa_kernel(kernel):
        agree(model, X)
    agree(model, X)
    assert report(model)["traces"] == 2 and "attention was as by default and is off" in notes(model)


@pytest.fixture
def simulated_h100(monkeypatch):
    """CUDA's settings on the CPU. Gives a function that does what a process's first choice of a kernel does there."""
    order = torch._C._get_sdp_priority_order()
    monkeypatch.setattr(torch_state, "settings", lambda _: torch_state._settings("cuda"))
    torch_state._settle_attention_order.cache_clear()
    yield lambda *_: torch._C._set_sdp_priority_order([3, 1, 2, 0, 4])
    torch._C._set_sdp_priority_order(order)
    torch_state._settle_attention_order.cache_clear()


def test_on_a_simulated_h100_the_kernels_are_ordered_before_the_first_trace(enable, simulated_h100, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch, "empty", lambda *sizes, device, **more: torch.zeros(*sizes, **more))
        patch.setattr(torch_state.private_aten, "sdpa_choice", simulated_h100)
        assert "CUDNN_ATTENTION, FLASH" in str(torch_state.settings("cuda"))
    agree(model := enable(Block(attend)), X)
    simulated_h100()
    agree(model, X)
    assert report(model)["traces"] == 1


def test_on_a_simulated_h100_a_trace_may_reorder_the_kernels(enable, simulated_h100, monkeypatch):
    capture = dynamo.capture
    monkeypatch.setattr(dynamo, "capture", lambda *args: (capture(*args), simulated_h100())[0])
    agree(model := enable(Block(attend)), X, calls=4)
    assert report(model)["traces"] == 2 and not report(model)["fallbacks"]


@pytest.fixture
def deterministic():
    yield lambda: torch.use_deterministic_algorithms(True)
    torch.use_deterministic_algorithms(False)


def test_deterministic_algorithms_are_noticed(enable, deterministic):
    agree(model := enable(Block(Block.linear)), X)
    deterministic()
    agree(model, X)
    assert "use_deterministic_algorithms was as by default and is on" in notes(model)


def test_plain_torch_compile_notices_both(monkeypatch, deterministic):
    compiles, original = [], Compiler.compile
    monkeypatch.setattr(Compiler, "compile", lambda *args: compiles.append(1) or original(*args))
    function = torch.compile(lambda x: attend(None, x), backend=backend, options={"target": "torch", "strict": True})
    function(X), function(X)
    assert len(compiles) == 1
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(function(X), attend(None, X))
    deterministic()
    function(X)
    assert len(compiles) == 3


@pytest.fixture
def foreground():
    """A job that a shell starts in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("foreground")
@pytest.mark.parametrize("after", [1, 5, 20, 40, 60])
def test_ctrl_c_in_a_trace_with_symbolic_sizes(enable, monkeypatch, after):
    model = enable(Block(lambda self, x: self.linear(x).view(-1, 4).softmax(0).T.flatten()))
    original, count = SymNode.__init__, iter(range(1, 10**9))

    def interrupted(*args, **kwargs):
        if next(count) == after:
            signal.raise_signal(signal.SIGINT)
        original(*args, **kwargs)

    monkeypatch.setattr(SymNode, "__init__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model(torch.ones(5, 8))
    agree(model, torch.ones(5, 8))
    assert not report(model)["fallbacks"] and signal.getsignal(signal.SIGINT) is signal.default_int_handler
