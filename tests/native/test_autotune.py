"""The autotuner, on made-up times: what it tries, whom it believes, and that it decides once."""

import itertools

import pytest
import torch

from accelshim.compiler import arithmetic
from accelshim.compiler.program.verify import verify
from accelshim.compiler.targets.native import NativeTarget
from accelshim.compiler.targets.native.planning import autotune, trials
from accelshim.compiler.targets.native.planning.planner import LIBRARY
from accelshim.store.cache import Cache
from tests.native.harness import A, assert_close, context, reference, sample, trace, trace_symbolic
from tests.native.test_fusion import block, block_inputs, conv, linear, resnet, resnet_inputs


@pytest.mark.parametrize(
    ("times", "wanted"),
    [
        ({0: [1], 1: [0.97], LIBRARY: [0.9]}, 0),
        ({0: [1], 1: [0.9], 2: [0.8], LIBRARY: [0.8]}, 2),
        ({0: [1], 1: [0.9], LIBRARY: [0.3]}, LIBRARY),
        ({0: [3, 3, 3, 3, 1], 1: [1.1], LIBRARY: [1.2]}, 0),  # the default was disturbed
        ({0: [1], 1: [1.1, 0.5], LIBRARY: [2]}, 1),  # the challenger was
    ],
)
def test_only_a_clear_and_lasting_lead_wins(times, wanted):
    clocks = {choice: itertools.cycle(seconds) for choice, seconds in times.items()}
    assert autotune.winner(list(times), lambda choice: next(clocks[choice])) == wanted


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
@pytest.mark.parametrize("pick", [max, min], ids=["a variant", "the library"])
@pytest.mark.parametrize(("write", "make"), [(block, block_inputs), (resnet, resnet_inputs)])
def test_any_choice_is_right_and_is_made_once(write, make, pick, dtype, tmp_path, monkeypatch):
    races = []

    def winner(choices, seconds):
        races.append([seconds(choice) for choice in choices])
        return pick(choices)

    target, inputs = NativeTarget(), make(dtype)
    program, told = trace(write, *inputs), context(Cache(tmp_path))
    target.build(program, context())  # so that the kernels are not built again
    monkeypatch.setattr(trials, "_LEAST_MULTIPLY_ADDS", 1)
    monkeypatch.setattr(autotune, "winner", winner)
    monkeypatch.setattr(autotune, "computes_in", lambda dtype: True)
    monkeypatch.setattr(autotune, "_known", {})
    target.build(program, context(told.cache, disable=["native_autotune"]))
    assert not races

    binary = target.build(program, told)
    executable = target.load(binary, program, told)
    assert bool(executable.library_kernels) == (pick is min)
    assert not executable.fallbacks
    ours, torch_faster, torch_only = executable.arithmetic
    assert (torch_faster > 0, torch_only) == (pick is min, 0)
    assert ours + torch_faster == arithmetic.of_program(program)
    assert_close(executable.run(inputs)[0], reference(program, inputs)[0][0])

    assert races
    races.clear()
    monkeypatch.setattr(autotune, "_known", {})
    assert target.build(program, told) == binary
    assert not races


@pytest.mark.parametrize("matrix_units", [False, True])
def test_a_symbolic_op_is_raced_only_against_matrix_units_and_keeps_its_few_rows(matrix_units, tmp_path, monkeypatch):
    raced = []

    def race(self, trial, precision):
        raced.append(trial.inputs[0].value.shape)
        return LIBRARY

    monkeypatch.setattr(trials, "has_matrix_units", lambda: matrix_units)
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
