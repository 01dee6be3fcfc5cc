"""`torch.compile(..., backend="accelshim")` on small functions."""

import inspect
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from accelshim.base.errors import AccelWarning, StrictError
from accelshim.base.options import Options
from accelshim.compiler import targets
from accelshim.compiler.targets import inductor
from accelshim.compiler.targets.base import Context
from accelshim.devices import get_device
from accelshim.store.cache import Cache
from tests.targets.support import agree, compiled

TARGETS = ["native", "stablehlo", "torch"]


class Odd(torch.nn.Module):
    def forward(self, x):
        return x.lgamma().cummax(1).values


class Outer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Odd()

    def forward(self, x):
        return self.inner(x.exp()) * 2


@pytest.mark.parametrize("target", TARGETS)
def test_an_op_with_no_lowering_runs_on_aten(target, monkeypatch):
    monkeypatch.setattr("accelshim.compiler.targets._warned", set())
    x = torch.randn(3, 5)
    with pytest.warns(AccelWarning) as warned:
        agree(compiled(Outer(), target, strict=False)(x), Outer()(x))
    assert all(any(name in str(warning.message) for warning in warned) for name in ("aten.lgamma", "aten.cummax"))


def test_strict_gives_one_error_with_every_op_its_module_and_its_line():
    with pytest.raises(StrictError) as raised:
        compiled(Outer())(torch.randn(3, 5))
    place = f"({__file__}:{inspect.getsourcelines(Odd.forward)[1] + 1})"
    assert str(raised.value).splitlines()[1:] == [
        f"  graph.inner: aten.lgamma.default: it has no lowering {place}",
        f"  graph.inner: aten.cummax.default: it has no lowering {place}",
    ]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("target", TARGETS)
def test_flex_attention(target):
    query, key, value = torch.randn(2, 4, 9, 8), torch.randn(2, 2, 11, 8), torch.randn(2, 2, 11, 6)
    slopes, lengths = torch.rand(4), torch.tensor([11, 5])
    mask = create_block_mask(lambda b, h, q, k: (k < q) & (k < lengths[b]), 2, None, 9, 11, "cpu")  # row 0 sees nothing

    def attend(query, key, value):
        masked = flex_attention(query, key, value, block_mask=mask, enable_gqa=True)
        biased, extra = flex_attention(
            *(query, key, value, lambda score, b, h, q, k: score.tanh() + slopes[h] * (k - q), mask),
            scale=0.5,
            enable_gqa=True,
            return_aux=AuxRequest(lse=True),
        )
        return masked, biased, extra.lse

    agree(compiled(attend, target)(query, key, value), attend(query, key, value))


def test_a_checkpointed_block():
    def block(x):
        return checkpoint(lambda y: y.sin() * 2, x, use_reentrant=False) + x

    x = torch.randn(3)
    agree(compiled(block)(x), block(x))


def test_writes_to_arguments_and_views_of_them():
    def change(x, y):
        x[1:].mul_(y[1:])
        y.t()[0] = x[:, 1]
        return x.sum(0), y[0]

    ours, theirs = ([torch.arange(12.0).view(3, 4) + n for n in (0, 5)] for _ in range(2))
    results = compiled(change)(*ours)
    agree([results, ours], [change(*theirs), theirs])
    assert results[1].data_ptr() == ours[1].data_ptr()


def test_a_tensor_as_a_subscript_and_a_swept_number():
    def pick(x, place, scale):
        y = x.clone()
        y[:, place] = x[None, place, :4] * scale + x[..., place, None][:, 0]
        return y

    x, fast = torch.randn(4, 5), compiled(pick)
    for place, scale in [(1, 0.5), (-2, 0.5), (3, 0.25), (3, 3.0)]:
        agree(fast(x, torch.tensor(place), scale), pick(x, torch.tensor(place), scale))


def test_autocast_inside_and_outside():
    def mixed(x, w):
        with torch.autocast("cpu", enabled=False):
            exact = F.linear(x, w)
        return exact, F.linear(x, w)

    x, w = torch.randn(3, 8), torch.randn(5, 8)
    with torch.autocast("cpu"):
        (exact, rough), expected = compiled(mixed)(x, w), mixed(x, w)
    agree(exact, expected[0])
    agree(rough, expected[1], 2e-2)


def test_random_ops_draw_what_eager_draws():
    def noisy(x):
        return F.dropout2d(x + torch.randn_like(x), 0.5)

    x, fast = torch.randn(2, 6, 3, 3), compiled(noisy, leave_on_aten=["aten.randn_like", "aten.bernoulli"])
    results = [(torch.manual_seed(1), function(x))[1] for function in (fast, noisy)]
    agree(*results)


def test_a_graph_that_needs_gradients_runs_eager(monkeypatch):
    monkeypatch.setattr("accelshim.compiler.targets._warned", set())
    x = torch.randn(3, requires_grad=True)
    with torch.enable_grad(), pytest.warns(AccelWarning, match="gradient"):
        compiled(lambda x: x.sin().sum())(x).backward()
    agree(x.grad, x.cos())


def sized(x):
    height, width = x.shape[-2:]
    grid = torch.stack(torch.meshgrid(torch.arange(height) / (height / 4), torch.arange(width) * 0.5, indexing="ij"))
    x = F.pad(x + grid, (0, width % 2, 1, 0))
    tokens = F.interpolate(F.avg_pool2d(x, 2), scale_factor=2).flatten(2).mT[:, None]
    seen = torch.ones(tokens.shape[2], tokens.shape[2], dtype=torch.bool).tril()
    return F.scaled_dot_product_attention(tokens, tokens, tokens, seen)[:, :, -3:] * width**-0.5


@pytest.mark.parametrize("target", ["native", "torch"])
def test_one_trace_serves_every_size(target):
    fast = compiled(sized, target, dynamic=True)
    agree(fast(x := torch.randn(3, 2, 7, 9)), sized(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in [(4, 2, 11, 13), (5, 2, 9, 9)]:
            agree(fast(x := torch.randn(shape)), sized(x))


@pytest.mark.parametrize("target", TARGETS)
def test_a_triangular_solve_is_a_library_kernel_and_no_fallback(target):
    def solve(a, b):
        return torch.linalg.solve_triangular(a.tanh(), b, upper=False, unitriangular=True) * 2

    a, b = torch.randn(2, 3, 5, 5), torch.randn(2, 3, 5, 4)
    agree(compiled(solve, target)(a, b), solve(a, b))


def test_inductor_needs_triton_on_cuda_and_not_on_mps(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(inductor.private, "has_triton", lambda: False)
    target = targets.find("inductor")
    cuda, mps = (Context(get_device(name), torch.device(name), Options(), Cache()) for name in ("cuda", "mps"))
    assert "needs Triton" in target.unavailable(cuda)
    assert target.unavailable(mps) is None and target.fingerprint(mps)
