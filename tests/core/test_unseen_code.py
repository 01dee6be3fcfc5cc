"""Code that Dynamo would run once and take on trust. It is traced and guarded, or else runs as Python at each call."""

import builtins
import colorsys
import functools
import time
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accelshim import AccelWarning, enable_accel
from accelshim.compiler.capture.guards import Guard, GuardSet
from tests.core.edits import Host
from tests.core.twins import Twins, report

X = torch.linspace(-1, 1, 16).view(2, 8)


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(8, 8), function

    def forward(self, x):
        return self.function(self.layer(x))


def twins_of(function, compiled=True, **options):
    """After so many calls that a watch has taken the guards over."""

    def make():
        torch.manual_seed(0)
        return Host(Block(function))

    run = torch.no_grad()(lambda model: model(X)[0])
    twins = Twins(make, run, compiled=compiled, target="torch", **{"strict": compiled, **options})
    for _ in range(4):
        twins.check(compiled=compiled)
    return twins


def as_method(factor, patch, library):
    patch.setattr(torch.Tensor, "sin", lambda x: x * factor())
    return lambda x: x.sin()


def as_builtin_behind_a_function(factor, patch, library):
    patch.setattr(torch._C._nn, "silu", lambda x: x * factor())
    return lambda x: F.silu(x)


def as_constant(factor, patch, library):
    constant = torch.compiler.assume_constant_result(lambda: factor())
    return lambda x: x * constant()


def as_autograd_function(factor, patch, library):
    @torch.compiler.allow_in_graph
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * factor()

    return lambda x: Scale.apply(x)


def as_substituted(factor, patch, library):
    def scale(x):
        return x * factor()

    torch.compiler.substitute_in_graph(scale)(lambda x: x * 2)
    return scale


def as_operator(factor, patch, library):
    patch.setattr(torch.Tensor, "__rtruediv__", lambda x, other: x * factor())
    return lambda x: 2 / x


def as_property(factor, patch, library):
    patch.setattr(torch.Tensor, "mT", property(lambda x: x * factor()), raising=False)
    return lambda x: x.mT


def as_composite(factor, patch, library):
    library.define("scale(Tensor x) -> Tensor")
    library.impl("scale", lambda x: x * factor(), "CompositeImplicitAutograd")
    return lambda x: torch.ops.unseen.scale(x)


TRACED = {
    "allow_in_graph": lambda factor, *_: torch.compiler.allow_in_graph(lambda x: x * factor()),
    "a marked partial": lambda factor, *_: torch.compiler.allow_in_graph(functools.partial(lambda x: x * factor())),
    "inside torch's decorator": lambda factor, *_: torch.compiler.allow_in_graph(
        torch.no_grad()(lambda x: x * factor())
    ),
    "a marked autograd function": as_autograd_function,
    "assume_constant_result": as_constant,
    "substitute_in_graph": as_substituted,
    "a tensor's method": as_method,
    "the builtin behind a function": as_builtin_behind_a_function,
}
NOT_TRACED = {"an operator": as_operator, "a property": as_property, "a composite operator": as_composite}


@pytest.fixture
def library():
    with torch.library._scoped_library("unseen", "FRAGMENT") as library:
        yield library


class Settings:
    factor1 = 2.0


@pytest.mark.parametrize("kind", TRACED)
def test_a_name_that_it_computes_is_guarded(kind, monkeypatch, library):
    twins = twins_of(TRACED[kind](lambda: getattr(Settings, "factor" + str(1)), monkeypatch, library))
    twins.after(lambda model: monkeypatch.setattr(Settings, "factor1", -3.0))


@pytest.mark.parametrize("kind", TRACED | NOT_TRACED)
def test_a_file_is_read_at_each_call(kind, monkeypatch, library, tmp_path):
    (file := tmp_path / "factor").write_text("2")
    function = (TRACED | NOT_TRACED)[kind](lambda: float(file.read_text()), monkeypatch, library)
    with pytest.warns(AccelWarning):
        twins = twins_of(function, compiled=False)
    twins.after(lambda model: file.write_text("-3"), compiled=False)
    assert report(twins.ours)["fallbacks"]


@pytest.mark.filterwarnings("ignore::accelshim.AccelWarning")
@pytest.mark.parametrize("clock", [time.time_ns, time.perf_counter_ns])
def test_the_clock_is_read_at_each_call(clock):
    now = torch.compiler.assume_constant_result(lambda: clock())
    model = enable_accel(Host(Block(lambda x: torch.full_like(x, now(), dtype=torch.int64))), target="torch")
    for _ in range(3):
        with torch.no_grad():
            assert clock() <= model(X)[0][0, 0].item() <= clock()


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def other_max(original):
    return lambda *args, **kwargs: 7 if args == (1, 2, 3) else original(*args, **kwargs)


def attention(x):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3)


def hue(x):
    return x * colorsys.hls_to_rgb(0.1, 0.5, 0.5)[0]


PATCHES = {
    "a function": (lambda x: F.silu(x), F, "silu", doubled),
    "the builtin that it calls": (F.silu, torch._C._nn, "silu", lambda _: lambda x: x.cos()),
    "that builtin, by another": (F.silu, torch._C._nn, "silu", lambda _: torch.tanh),
    "a wrapper around that builtin": (F.silu, torch._C._nn, "silu", doubled),
    "a wrapper around a layer's function": (torch.tanh, F, "linear", doubled),
    "a wrapper around attention": (attention, F, "scaled_dot_product_attention", doubled),
    "a helper in Python": (lambda x: F.softmin(x), F, "_get_softmax_dim", lambda _: lambda *args: 0),
    "a method that it calls": (lambda x: F.softmax(x, 1), torch.Tensor, "softmax", doubled),
    "what a method calls": (lambda x: x.norm(dim=1), torch.linalg, "vector_norm", doubled),
    "a method that leaves no node": (lambda x: x * x.dim(), torch.Tensor, "dim", lambda _: lambda x: 5),
    "an operator": (lambda x: x / 3, torch.Tensor, "__truediv__", lambda _: lambda x, other: x.div(2 * other)),
    "its defaults": (F.leaky_relu, F.leaky_relu, "__defaults__", lambda _: (0.5, False)),
    "a helper in the standard library": (hue, colorsys, "_v", doubled),
    "a constant there": (hue, colorsys, "ONE_THIRD", lambda _: 0.0),
    "a builtin that it uses": (lambda x: x * colorsys.rgb_to_hsv(1, 2, 3)[2], builtins, "max", other_max),
}


@pytest.mark.filterwarnings("ignore:Implicit dimension", "ignore::accelshim.AccelWarning")
@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_inside_a_library_takes_effect(name, monkeypatch):
    function, owner, attribute, replace = PATCHES[name]
    twins, original = twins_of(function, strict=False), getattr(owner, attribute)
    patched = replace(original)
    twins.after(lambda model: monkeypatch.setattr(owner, attribute, patched), compiled=False)
    twins.after(lambda model: monkeypatch.undo(), compiled=False)


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
def test_a_kernel_that_python_registers_for_one_of_torchs_operators_takes_effect():
    twins = twins_of(F.mish, strict=False)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mish", torch.tanh, "CPU")
        with pytest.warns(AccelWarning, match=r"replaced from Python \(aten::mish\)"):
            twins.after(lambda model: None, compiled=False)


def test_new_code_for_a_librarys_function_takes_effect_at_the_next_block(monkeypatch):
    codes = [nn.SiLU.forward.__code__] * 2

    def make():
        torch.manual_seed(0)
        model = Host(Block(nn.SiLU()), Block(nn.SiLU()))
        for block, at in zip(model.blocks.values(), (1, 0), strict=True):  # the second puts the first code back
            block.register_forward_hook(lambda *_, at=at: monkeypatch.setattr(nn.SiLU.forward, "__code__", codes[at]))
        return model

    twins = Twins(make, torch.no_grad()(lambda model: model(X)[1]), target="torch")
    assert [twins.check() for _ in range(4)] == [0] * 4
    codes[1] = (lambda self, input: input * 3).__code__
    twins.after(lambda model: None)


def test_explaining_a_miss_shows_no_warning():
    guards = GuardSet({"_p0": "args[0].T"}, [Guard("_p0.ndim", "2")], [])  # torch warns of `.T` on three dimensions
    with warnings.catch_warnings(record=True, action="always") as seen:
        torch.set_warn_always(True)
        try:
            changes = guards.changes(nn.Identity(), (torch.ones(2, 2, 2),), {})
        finally:
            torch.set_warn_always(False)
    assert [change.now for change in changes] == ["3"] and not seen
