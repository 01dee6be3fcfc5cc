"""Python values that traced code reads from its inputs: a truth value is a guard, and an int is a size."""

import copy

import pytest
import torch

from accelshim import AccelWarning, StrictError
from accelshim.base.unchanged import modules_unchanged
from tests.core.test_same_as_eager import Block, X, _no_grad, agree, enable, notes  # noqa: F401
from tests.core.twins import finish, report, start

# ruff: noqa: F811

ONES, PADDED = torch.ones(2, 5, dtype=torch.long), torch.tensor([[0, 1, 1], [1, 1, 1]])


def masked(self, x, mask):
    return self.linear(x) if mask.to(x.device, torch.bool).sum() == mask.numel() else -self.linear(x)


def test_a_branch_costs_a_trace_for_each_way_and_none_for_a_size(enable):
    model = enable(Block(masked))
    for mask in (ONES, PADDED, ONES.repeat(2, 2), PADDED.repeat(3, 1), ONES):
        agree(model, X, mask, calls=4)
    assert report(model)["traces"] == 2
    assert "it branches on the values in input 2" in notes(model)


@pytest.mark.parametrize(
    "read",
    [
        lambda t: bool(t.all()),
        lambda t: not t.all(),
        lambda t: t.all().item(),
        lambda t: int(t.all()),
        lambda t: 1 if t.ndim == 2 and t.all() else 0,
        lambda t: (t[0, 0] or t[1, 0] + 2) * 2,
        lambda t: (t[0, 0] and t[1, 0] + 2) * 2,
        lambda t: 0 in t,
        lambda t: all(row.all() for row in t[:2].unbind()),
        lambda t: t.sum().item(),
        lambda t: t[:, :1].sum(0).item(),
        lambda t: sum(t[:, 0].tolist()),
        lambda t: t[:, :2].tolist()[0][0],
    ],
)
def test_each_way_to_read_a_value(enable, read):
    model = enable(Block(lambda self, x, t: self.linear(x) + read(t)))
    for mask in (ONES, PADDED, ONES):
        agree(model, X, mask)


def test_other_ints_need_no_new_trace(enable):
    def function(self, x, ends):
        return torch.cat([part.softmax(0) for part in self.linear(x).split((ends[1:] - ends[:-1]).tolist())])

    model = enable(Block(function))
    for ends in ([0, 2, 5], [0, 7, 9], [0, 3, 6]):
        agree(model, torch.randn(ends[-1], 8), torch.tensor(ends))
    assert report(model)["traces"] == 1
    agree(model, torch.randn(9, 8), torch.tensor([0, 2, 5, 9]))


def test_a_buffer_that_the_program_updates_is_read_at_every_call(enable):
    def function(self, x):
        y = self.linear(x) if self.count < 5 else -self.linear(x)
        self.count.add_(1)
        return y

    block = Block(function)
    block.register_buffer("count", torch.tensor(0))
    twin, model = copy.deepcopy(block), enable(block)
    with modules_unchanged():
        for _ in range(8):
            torch.testing.assert_close(model(X), [twin(X)])
    assert (report(model)["traces"], report(model)["compiled_calls"]) == (2, 8)


def _written(t):
    t[0, 0] = 0
    return t.all()


def _written_through_a_view(t):
    kept = t + 0
    kept.view(-1).zero_()
    return kept.all()


def _written_through_data(t):
    t.data.mul_(0)
    return t.all()


@pytest.mark.parametrize(
    "read",
    [
        _written,
        _written_through_a_view,
        _written_through_data,
        lambda t: (t @ t.T).all(),
        lambda t: torch.rand(()) < 2,
        lambda t: [0, 1, 2, 3, 4, 5][t[0].sum().item()],  # which would be a trace for each value
    ],
)
def test_any_other_read_runs_as_python(enable, read):
    def function(self, x, t):
        return self.linear(x) if read(t) else -self.linear(x)

    model = enable(block := Block(function), strict=False)
    with pytest.warns(AccelWarning, match="did not compile"):
        torch.testing.assert_close(model(X, ONES.clone()), [function(block, X, ONES.clone())])


def test_a_float_is_no_trace_for_each_value(enable):
    model = enable(Block(lambda self, x, t: self.linear(x) * t.item()))
    for value in (0.5, 1.5, 2.5):
        agree(model, X, torch.tensor(value))
    assert report(model)["traces"] == 1


def test_code_that_goes_another_way_at_every_call_is_given_up(enable):
    model = enable(Block(lambda self, x, t: self.linear(x) + sum(2**i for i in range(5) if t[i])))
    flags = [torch.tensor([count >> i & 1 for i in range(5)]) for count in range(10)]
    for each in flags[:8]:
        agree(model, X, each)
    for each in flags[8:]:
        with pytest.raises(StrictError, match="in more than 8 ways"):
            model(X, each)
    assert report(model)["traces"] == 8


def test_a_warm_start_checks_the_values(tmp_path):
    code = """
        from tests.core.edits import Host
        from tests.core.test_value_reads import *
        torch.set_grad_enabled(False)
        model, traces = enable_accel(Host(Block(masked)), strict=True, target="torch", cache_dir={folder!r}), []
        for mask in {masks}:
            agree(model, X, mask)
            traces.append(report(model)["traces"])
        print(traces)
    """
    assert finish(start(code.format(folder=str(tmp_path), masks="[ONES]"))) == [1]
    assert finish(start(code.format(folder=str(tmp_path), masks="[ONES.repeat(2, 2), PADDED]"))) == [0, 1]
