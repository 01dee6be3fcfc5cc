import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from accelshim import AccelError, accel_report, boundary, enable_accel
from accelshim.base.errors import OptionError
from accelshim.devices import attention, register_attention
from tests.cli.support import python
from tests.passes.models import Stack, rows


def matches_eager(between, counts=(5,), **options):
    model = enable_accel(Stack(between), strict=True, **options)
    for count in counts:
        torch.testing.assert_close(model(rows(count)), Stack(between)(rows(count)))
    report = accel_report(model).to_dict()
    assert (report["compiled_calls"], report["eager_calls"]) == (len(counts), 0)
    return report


@pytest.mark.parametrize("target", ["native", "torch", "stablehlo"])
def test_it_runs_as_it_is_once_a_call_and_at_any_length(target):
    lengths = []

    @boundary(like="x")
    def untraceable(x, power: int = 2):
        lengths.append(x.shape[1])
        return torch.from_numpy(x.numpy() ** power) if x.sum().item() > -1e9 else x

    report = matches_eager(lambda x: untraceable(x.tanh(), 3).sin(), (5, 6, 7), target=target)
    assert lengths == [5, 5, 6, 6, 7, 7]  # compiled, then the eager twin
    assert report["traces"] <= 2


@pytest.mark.parametrize("target", ["native", "torch"])
def test_it_adds_no_copy(target):
    addresses = []

    @boundary(like="x")
    def noted(x):
        result = x + 1
        addresses.extend([x.data_ptr(), result.data_ptr()])
        return result

    def function(x):
        return noted(noted(x.mT).mT).sin()

    x = rows()
    result = torch.compile(function, backend="accelshim", options={"target": target, "strict": True})(x)
    given, made, taken, _ = addresses
    assert (given, taken) == (x.data_ptr(), made)
    torch.testing.assert_close(result, function(x))


def test_shapes_from_a_function_and_several_results():
    @boundary(like=lambda x, k: (x.new_empty(*x.shape[:-1], k), x.new_empty(*x.shape[:-1], k, dtype=torch.int64)))
    def largest(x, k: int) -> tuple[torch.Tensor, torch.Tensor]:
        return tuple(x.topk(k))

    def between(x):
        values, places = largest(x, 3)
        return x * values.sum(-1, keepdim=True) + places[..., :1]

    matches_eager(between, (5, 6, 7))


@pytest.mark.parametrize("target", ["native", "torch", "stablehlo"])
def test_a_declared_write_is_seen_after_the_call_and_not_before_it(target):
    @boundary(mutates=["total", "x"])
    def accumulate(total, x):
        total += x.sum()
        x.clamp_(min=0)

    def function(total, x):
        y = x.cos()
        before = y * total
        accumulate(total, y)
        return before + y * total

    ours, theirs = torch.ones(1), torch.ones(1)
    compiled = torch.compile(function, backend="accelshim", fullgraph=True, options={"target": target, "strict": True})
    for _ in range(2):
        torch.testing.assert_close(compiled(ours, rows()), function(theirs, rows()))
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("body", [lambda x: x, lambda x: x.mT.contiguous().mT], ids=["its argument", "other strides"])
def test_a_result_in_unexpected_memory_is_still_right(body):
    matches_eager(boundary(like="x")(body))


def test_a_result_unlike_its_declaration_is_an_error():
    @boundary(like="x")
    def halved(x):
        return x[..., :4]

    with pytest.raises(AccelError, match=r"halved returned torch.float32 \[2, 5, 4\].* declares .*\[2, 5, 8\]"):
        enable_accel(Stack(halved))(rows())


def test_gradients_flow_outside_compiled_code():
    x = rows().requires_grad_()
    boundary(like="x")(lambda x: x * 3)(x).sum().backward()
    assert (x.grad == 3).all()


def test_a_warm_start_runs_the_body_as_it_is_now(tmp_path, monkeypatch, capsys):
    script = """
import torch, accelshim
from tests.passes.models import Stack, rows

@accelshim.boundary(like="x")
def scaled(x):
    return x * FACTOR

model = accelshim.enable_accel(Stack(scaled), strict=True, target="torch", cache_dir="cache")
torch.testing.assert_close(model(rows()), Stack(scaled)(rows()))
print(accelshim.accel_report(model).to_dict()["traces"])
"""
    monkeypatch.chdir(tmp_path)
    Path("script.py").write_text(script.replace("FACTOR", "2"))
    runpy.run_path("script.py", run_name="__main__")
    Path("script.py").write_text(script.replace("FACTOR", "3"))
    assert (capsys.readouterr().out, python("script.py", cwd=tmp_path)) == ("1\n", "0\n")


def test_a_registered_attention_kernel_is_a_boundary(monkeypatch):
    monkeypatch.setattr(attention, "_kernels", attention.registered())
    largest = []

    def watched(query, key, value, **settings):
        largest.append(query.max().item())
        return F.scaled_dot_product_attention(query, key, value, **settings)

    register_attention("watched", watched)
    matches_eager(lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None])[0], attention="watched")
    assert len(largest) == 1


@pytest.mark.parametrize(
    ("keywords", "function", "message"),
    [
        ({}, lambda x: x, "needs like="),
        ({"like": "y"}, lambda x: x, "Valid choices: x"),
        ({"like": 0}, lambda x: x, "the name of an argument"),
        ({"like": "x", "mutates": "z"}, lambda x: x, "Valid choices: x"),
        ({"like": "x"}, lambda self, x: x, "is a method"),
        ({"like": "x"}, lambda x, *rest: x, "must be named"),
        ({"like": "x"}, lambda x, table={}: x, "cannot be a boundary"),
    ],
)
def test_a_bad_declaration_is_refused(keywords, function, message):
    with pytest.raises(OptionError, match=message):
        boundary(**keywords)(function)
