"""Work that threads share: steps side by side, experts, and the rehearsal that the scaling model replays."""

import math

import pytest
import torch

from accelshim.compiler.targets import native
from accelshim.compiler.targets.native.planning.planner import make_plan
from benchmarks import replay
from tests.native.harness import assert_close, load, reference, sample, threads, trace

COUNTS = (1, 2, 5, 16, 64)


def assert_equal_bits(write, *inputs):
    executable = load(program := trace(write, *inputs))
    found = []
    for count in COUNTS:
        with threads(count):
            found.append(executable.run(inputs))
    for expected, first, *others in zip(reference(program, inputs)[0], *found, strict=True):
        assert_close(first, expected)
        assert all(torch.equal(first, other) for other in others)
    return make_plan(program)


def two_streams(b, x, y, first, second):
    for _ in range(3):
        x, y = b.unary("tanh", b.matmul(x, first)), b.unary("tanh", b.matmul(y, second))
    return [x, y]


STREAMS = sample(90, 70), sample(33, 50), sample(70, 70) / 8, sample(50, 50) / 8


def test_independent_steps_run_side_by_side():
    assert any(step.beside for step in assert_equal_bits(two_streams, *STREAMS).steps)


def test_a_step_waits_for_what_it_reads():
    plan = assert_equal_bits(lambda b, x, w: b.matmul(b.matmul(x, w), w), STREAMS[0], STREAMS[2])
    assert not any(step.beside for step in plan.steps)


@pytest.mark.parametrize("ends", [[0, 1, 1, 2], [3, 30, 60, 700], list(range(30, 1230, 30))], ids=lambda ends: ends[-1])
@pytest.mark.parametrize("linear", [True, False])
def test_experts_side_by_side(ends, linear):
    def write(b, x, weights, ends, bias):
        return b.add(b.emit("grouped_matmul", [x, weights, ends], x.dtype, (x.shape[0], 150)), bias)

    weights = sample(len(ends), 150, 300).mT if linear else sample(len(ends), 300, 150)
    assert_equal_bits(write, sample(ends[-1] + 1, 300), weights, torch.tensor(ends), sample(ends[-1] + 1, 150))


def test_loops_and_reductions():
    def write(b, x):
        return [b.reduce("sum", x, [dim]) for dim in (0, 1)] + [b.unary("exp", x)]

    assert_equal_bits(write, sample(300, 700))


def test_a_rehearsal_does_the_work_and_logs_its_tasks():
    inputs, logs = (sample(600, 300), sample(300, 500)), []
    executable = load(trace(lambda b, x, w: b.matmul(x, w), *inputs))
    with native.profile() as profile:
        profile.instead = lambda call: logs.extend(replay.record(call, count) for count in (1, 16))
        (result,) = executable.run(inputs)
    assert torch.equal(result, executable.run(inputs)[0])
    few, many = ([task for step in log for phase in step.phases for task in phase.tasks] for log in logs)
    assert len(few) < 16 < len(many) and sum(size for _, size in few) >= 4 * (600 * 300 + 300 * 500 + 600 * 500)


def test_a_replay_is_bound_by_its_longest_thread_or_by_memory():
    def seconds(tasks, bandwidth=math.inf, beside=False):
        steps = [replay.Step(False, [replay.Phase(1, tasks)]), replay.Step(beside, [replay.Phase(0, [(2, 0)])])]
        return sum(replay.replay(steps, replay.Machine(4, bandwidth)))

    assert seconds([(3, 0)] * 5) == pytest.approx(1 + 6 + 2, abs=1e-3)
    assert seconds([(3, 0)] * 5, beside=True) == pytest.approx(1 + 6, abs=1e-3)
    assert seconds([(3, 100)] * 4, bandwidth=40) == pytest.approx(1 + 10 + 2, abs=1e-3)
