"""Int8 and packed weights on torch's matmuls. The races are given their winners, so any CPU checks the results."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from accelshim.compiler.program.verify import verify
from accelshim.compiler.targets.native import NativeTarget, cpu
from accelshim.compiler.targets.native.ops.torch_matmul import Route
from accelshim.compiler.targets.native.planning import autotune, trials
from accelshim.compiler.targets.native.planning.precision import Precision
from accelshim.store.cache import Cache
from tests.kernels.test_int8 import error, in_plain_torch
from tests.kernels.test_packed import weight
from tests.native.harness import A, context, reference, sample, threads, trace, trace_symbolic
from tests.native.test_fusion import linear

pytestmark = pytest.mark.skipif(cpu.integer_dot() is None, reason="this CPU has no integer dot product")


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Loads a program on a CPU whose matrix units win on the given route, or lose on all if that is None."""
    monkeypatch.setattr(trials, "_LEAST_MULTIPLY_ADDS", 1)
    monkeypatch.setattr(autotune, "has_matrix_units", lambda: True)
    monkeypatch.setattr(autotune, "has_integer_matrix_units", lambda: True)
    monkeypatch.setattr(autotune, "computes_in", lambda dtype: True)
    race = autotune.Tuner._race

    def build(program, winner, precision="full"):
        def rigged(self, trial, precision, routes):
            verify(trial)
            wins = (route is winner for route in routes)
            monkeypatch.setattr(autotune, "torch_wins", lambda ours, theirs: ours() + theirs() > 0 and next(wins))
            return race(self, trial, precision, routes)

        monkeypatch.setattr(autotune.Tuner, "_race", rigged)
        monkeypatch.setattr(autotune, "_known", {})
        target, told = NativeTarget(), dataclasses.replace(context(Cache(tmp_path / str(winner))), precision=precision)
        return target.load_any_size(target.build(program, told), program, told)

    return build


def stored(name, n, k, dtype):
    """A layer whose weight is in this format, and the tensors of that weight."""
    if name == "dense":
        return linear, [sample(n, k, dtype=dtype)]
    if name == "gpt2":
        return lambda b, x, w: b.matmul(x, w), [sample(k, n, dtype=dtype)]
    data, packing = weight(name, (n, k))[1:]
    if name in ("int8", "float8_e4m3fn"):
        return lambda b, x, w: linear(b, x, b.cast(w, dtype)), [data]
    scales = [packing.fields["scales"][: n * k // 64]] if name == "nf4" else []
    attrs = {"format": name, "in_half": False}
    return lambda b, x, *w: linear(b, x, b.emit("unpack", w, dtype, (n, k), **attrs)), [data, *scales]


def values(name, n, k):
    """That weight as a float32 matrix [k, n]."""
    layer, weights = stored(name, n, k, torch.float32)
    return reference(trace(layer, *(inputs := [torch.eye(k), *weights])), inputs)[0][0]


@pytest.mark.parametrize(
    ("name", "k", "dtype"),
    [
        ("q4_0", 1600, torch.bfloat16),
        ("q4_k", 1792, torch.bfloat16),
        ("nf4", 128, torch.float16),
        ("float8_e4m3fn", 77, torch.bfloat16),
        ("int8", 1601, torch.float32),
    ],
)
def test_a_packed_weight_is_unpacked_for_torch_only_if_that_wins(name, k, dtype, build):
    write, weights = stored(name, 21, k, dtype)
    program = trace(write, *(inputs := [sample(2, 9, k, dtype=dtype), *weights]))
    eager, exact = reference(program, inputs)[0][0], inputs[0].double() @ values(name, 21, k).double()
    for winner in (None, Route.FLOATS):
        executable = build(program, winner)(())
        assert dict(executable.library_kernels) == ({"matmul": 1} if winner else {}) and not executable.fallbacks
        with threads(3):
            (got,) = executable.run(inputs)
        assert error(got, exact) < max(1.05 * error(eager, exact), 1e-6)


@pytest.mark.parametrize(("name", "k"), [("dense", 100), ("dense", 3100), ("gpt2", 1537), ("q4_k", 1792)])
def test_torchs_int8_matmul_rounds_as_ours_does(name, k, build):
    layer, weights = stored(name, 201, k, torch.float32)
    inputs = [sample(2, 19, k), sample(201), *weights]
    inputs[0][..., 7] *= 30
    program = trace(lambda b, x, bias, *w: b.unary("silu", b.add(layer(b, x, *w), bias)), *inputs)
    ours, theirs = (build(program, winner, "int8")(()) for winner in (None, Route.INTEGERS))
    assert not ours.library_kernels and theirs.library_kernels and theirs.fusions["int8_matmul"] == 1
    assert theirs.arithmetic.torch_faster == ours.arithmetic.ours
    (got,) = theirs.run(inputs)
    assert error(got, F.silu(in_plain_torch(inputs[0], values(name, 201, k)) + inputs[1])) < 1e-3
    with threads(3):
        assert torch.equal(theirs.run(inputs)[0], got)
    inputs[0][1, 4, k - 1] = torch.nan
    (spoilt,) = theirs.run(inputs)
    assert spoilt[1, 4].isnan().all() and (spoilt != got).sum() == 201


def test_operands_that_are_int8_already_stay_exact(build):
    x, w = sample(40, 1600, dtype=torch.int8), sample(33, 1600, dtype=torch.int8)
    x[0, :900], w[0, :900], w[1, :900] = -128, -128, 127
    program = trace(lambda b, x, w: linear(b, b.cast(x, torch.float32), b.cast(w, torch.float32)), x, w)
    assert not build(program, Route.FLOATS)(()).library_kernels
    executable = build(program, Route.INTEGERS)(())
    assert executable.library_kernels and torch.equal(executable.run([x, w])[0].long(), x.long() @ w.long().T)


def test_any_number_of_rows_is_served_and_few_stay_ours(build):
    w = sample(64, 96)
    at = build(trace_symbolic(linear, (A, 96), w), Route.INTEGERS, "int8")
    for rows in (1, 127, 128, 131):
        executable, x = at((rows, 1, 1)), sample(rows, 96)
        assert bool(executable.library_kernels) == (rows >= 128)
        assert error(executable.run([x, w])[0], x @ w.T) < 1.3e-2


def test_without_units_for_integers_only_floats_are_raced(build, monkeypatch):
    monkeypatch.setattr(autotune, "has_integer_matrix_units", lambda: False)
    program = trace(linear, sample(40, 64), sample(64, 64))
    assert not build(program, Route.INTEGERS, "int8")(()).library_kernels
    assert build(program, Route.FLOATS, "int8")(()).library_kernels


def test_a_race_has_no_rows_that_our_matmul_could_skip(build, monkeypatch):
    distinct = []
    monkeypatch.setattr(autotune.Tuner, "_seconds", lambda _, __, x: distinct.append(len(x[0].unique(dim=0))) or 1)
    build(trace(linear, sample(40, 64), sample(64, 64)), None)
    assert distinct == [40, 40]


def test_the_trial_of_a_deep_int8_matmul_is_in_int8_too():
    program = trace(linear, *(torch.empty(rows, 15360, device="meta") for rows in (4096, 3072)))
    ((*_, trial),) = trials.trials(program, Precision(program, "int8").integers)
    assert Precision(trial, "int8").integers
