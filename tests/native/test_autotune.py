"""The autotuner, on made-up times: what it tries, whom it believes, and that it decides once."""

import itertools

import pytest
import torch

from accelshim.compiler import arithmetic
from accelshim.compiler.program.verify import verify
from accelshim.compiler.targets.native import NativeTarget
from accelshim.compiler.targets.native.planning import autotune, trials
from accelshim.store.cache import Cache
from tests.native.harness import A, assert_close, context, reference, sample, trace, trace_symbolic
from tests.native.test_fusion import block, block_inputs, conv, linear, resnet, resnet_inputs


@pytest.mark.parametrize(
    ("times", "wanted"),
    [
        (([1], [0.9]), False),
        (([1], [0.8]), True),
        (([3, 3, 3, 3, 1], [1.2]), False),  # our kernel was disturbed
        (([1], [1.05, 0.5]), True),  # torch's was
    ],
)
def test_only_a_clear_and_lasting_lead_wins(times, wanted):
    assert autotune.torch_wins(*(itertools.cycle(seconds).__next__ for seconds in times)) == wanted


def attention(b, q, k):
    return b.attention(q, k, k, None, 0.1, False)


def trials_of(write, *shapes):
    program = trace(write, *(torch.empty(shape, device="meta") for shape in shapes))
    return [trial for *_, trial in trials.trials(program)]


@pytest.mark.parametrize(
    ("write", "shapes"),
    [
        (linear, [(2, 4001, 3072), (27648, 3072)]),
        (lambda b, x, y: b.matmul(x, y), [(64, 900, 64), (64, 64, 900)]),
        (lambda b, x, w: conv(b, x, w, padding=1), [(3, 512, 255, 129), (512, 512, 3, 3)]),
        (lambda b, x, w: conv(b, x, w, stride=2), [(1, 2560, 65, 64), (1280, 2560, 3, 3)]),
        (lambda b, x, w: conv(b, x, w, padding=2), [(2, 256, 90001), (256, 256, 5)]),
        (attention, [(2, 24, 9000, 128), (2, 8, 9000, 128)]),
    ],
)
def test_a_trial_is_a_small_valid_program(write, shapes):
    (trial,) = trials_of(write, *shapes)
    verify(trial)
    assert arithmetic.of_program(trial) < 10**10
    assert all(4 * torch.Size(item.value.shape).numel() < 64 << 20 for item in trial.inputs)


def test_small_ops_and_decoding_steps_are_not_tuned_and_nearby_lengths_share():
    assert not trials_of(linear, (64, 64), (64, 64))
    assert not trials_of(linear, (8, 4096), (128000, 4096))
    assert trials_of(linear, (500, 1024), (1024, 1024)) == trials_of(linear, (505, 1024), (1024, 1024))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("torch_won", [False, True])
@pytest.mark.parametrize(("write", "make"), [(block, block_inputs), (resnet, resnet_inputs)])
def test_either_winner_is_right_and_is_found_once(write, make, torch_won, dtype, tmp_path, monkeypatch):
    races = []

    def torch_wins(*clocks):
        races.append([clock() for clock in clocks])
        return torch_won

    target, inputs = NativeTarget(), make(dtype)
    program, told = trace(write, *inputs), context(Cache(tmp_path))
    target.build(program, context(disable=["native_autotune"]))  # so that the kernels are not built again
    monkeypatch.setattr(trials, "_LEAST_MULTIPLY_ADDS", 1)
    monkeypatch.setattr(autotune, "torch_wins", torch_wins)
    monkeypatch.setattr(autotune, "has_matrix_units", lambda: True)
    monkeypatch.setattr(autotune, "computes_in", lambda dtype: True)
    monkeypatch.setattr(autotune, "_known", {})
    target.build(program, context(told.cache, disable=["native_autotune"]))
    assert not races

    binary = target.build(program, told)
    executable = target.load(binary, program, told)
    assert bool(executable.library_kernels) == torch_won
    assert not executable.fallbacks
    ours, torch_faster, torch_only = executable.arithmetic
    assert (torch_faster > 0, torch_only) == (torch_won, 0)
    assert ours + torch_faster == arithmetic.of_program(program)
    assert_close(executable.run(inputs)[0], reference(program, inputs)[0][0])

    assert races
    races.clear()
    monkeypatch.setattr(autotune, "_known", {})
    assert target.build(program, told) == binary
    assert not races


def test_without_matrix_units_nothing_is_timed_and_two_empty_caches_give_the_same_bits(tmp_path, monkeypatch):
    def write(b, x, weight, image, window):
        return [b.unary("gelu", linear(b, x, weight)), conv(b, image, window, padding=1)]

    inputs = [sample(128, 1024), sample(1024, 1024), sample(1, 64, 64, 64), sample(64, 64, 3, 3)]
    target, program = NativeTarget(), trace(write, *inputs)
    assert len(list(trials.trials(program))) == 2
    monkeypatch.setattr(autotune, "has_matrix_units", lambda: False)
    monkeypatch.setattr(autotune.Tuner, "_race", lambda *_: pytest.fail("a kernel was timed"))
    target.build(program, context())  # so that the kernels are not built again
    binaries, results = [], []
    for name in ("first", "second"):
        monkeypatch.setattr(autotune, "_known", {})
        told = context(Cache(tmp_path / name))
        binaries.append(target.build(program, told))
        results.append(target.load(binaries[-1], program, told).run(inputs))
    assert binaries[0] == binaries[1]
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("matrix_units", [False, True])
def test_a_symbolic_op_is_raced_only_against_matrix_units_and_keeps_its_few_rows(matrix_units, tmp_path, monkeypatch):
    raced = []

    def race(self, trial, precision, routes):
        raced.append(trial.inputs[0].value.shape)
        return routes[0]

    monkeypatch.setattr(autotune, "has_matrix_units", lambda: matrix_units)
    monkeypatch.setattr(autotune.Tuner, "_race", race)
    monkeypatch.setattr(autotune, "_known", {})
    target, program = NativeTarget(), trace_symbolic(linear, (A, 512), (512, 512))
    target.build(program, context(disable=["native_autotune"]))  # so that the kernels are not built again
    told = context(Cache(tmp_path))
    at = target.load_any_size(target.build(program, told), program, told)
    assert raced == [(512, 512)] * matrix_units
    for rows in (1, 127, 128):
        executable, x, weight = at((rows, 1, 1)), sample(rows, 512), sample(512, 512, seed=1)
        assert bool(executable.library_kernels) == (matrix_units and rows == 128)
        assert_close(executable.run([x, weight])[0], x @ weight.T)
