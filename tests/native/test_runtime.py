"""A loaded program under threads, forks, changing weights and too little memory."""

import multiprocessing
import resource
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from accelshim.compiler.targets.native import profile
from tests.native.harness import FLOATS, assert_close, load, reference, sample, threads, trace
from tests.native.test_fusion import block, block_inputs, linear, resnet, resnet_inputs

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def in_a_fork(function):
    """What `function` returns in a forked child."""
    forking = multiprocessing.get_context("fork")
    receiver, sender = forking.Pipe(duplex=False)
    child = forking.Process(target=lambda: sender.send(function()))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about forking beside threads
        child.start()
    sender.close()
    try:
        assert receiver.poll(60), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def test_outputs_share_memory_with_nothing():
    x = sample(4, 5)
    run = load(trace(lambda b, x: [x, x, (y := b.unary("exp", x)), y, b.constant(1.0, x.dtype)], x)).run
    first = run([x])
    kept = [output.clone() for output in first]
    second = run([x + 1])
    assert len({tensor.untyped_storage().data_ptr() for tensor in [x, *first, *second]}) == 11
    assert all(map(torch.equal, first, kept))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("write", "make"), [(block, block_inputs), (resnet, resnet_inputs)])
def test_weights_are_read_afresh_at_any_address(write, make, dtype):
    inputs = make(dtype)
    program = trace(write, *inputs)
    run = load(program).run
    for offset in (0, 1, 7):
        inputs = [torch.empty(x.numel() + offset, dtype=dtype)[offset:].view(x.shape).copy_(x) for x in inputs]
        (before,) = run(inputs)
        for weight in inputs[1:]:
            weight.data.mul_(0.8)
        (after,) = run(inputs)
        assert not torch.equal(before, after)
        assert_close(after, reference(program, inputs)[0][0])


@pytest.mark.parametrize(("write", "make"), [(block, block_inputs), (resnet, resnet_inputs)])
def test_the_number_of_threads_changes_no_bit(write, make):
    inputs = make(torch.float32)
    run = load(trace(write, *inputs)).run
    results = []
    for count in (1, 2, 3, 64):
        with threads(count):
            results += run(inputs)
    assert all(torch.equal(results[0], result) for result in results)


@linux_only
@pytest.mark.parametrize("count", [1, 3])
def test_a_forked_child_runs_on_as_many_threads_as_torch_is_given(count):
    inputs = block_inputs(torch.float32)
    run = load(trace(block, *inputs)).run

    def child():
        with threads(count):
            before = len(list(Path("/proc/self/task").iterdir()))
            return run(inputs)[0].tolist(), len(list(Path("/proc/self/task").iterdir())) - before

    with threads(2):
        (wanted,) = run(inputs)
        assert in_a_fork(child) == (wanted.tolist(), count - 1)
        assert torch.equal(run(inputs)[0], wanted)


def test_threads_share_loaded_programs():
    cases = []
    for write, inputs in [(block, block_inputs(torch.float32)), (resnet, resnet_inputs(torch.float32))]:
        run = load(trace(write, *inputs)).run
        for scale in (1, 2, 3):
            scaled = [inputs[0] * scale, *inputs[1:]]
            cases.append((run, scaled, run(scaled)[0]))
    with threads(2), ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda case: torch.equal(case[0](case[1])[0], case[2]), cases * 20))


def test_too_much_scratch_is_a_memory_error_and_the_next_call_works():
    def write(b, x):
        huge = b.unary("exp", b.broadcast(b.reshape(x, (1, 1)), (1 << 25, 1 << 25)))
        return [b.reduce(how, huge, [0, 1]) for how in ("min", "max")]

    x = sample(1)
    small = load(trace(lambda b, x: b.unary("exp", x), x))
    with pytest.raises(MemoryError, match="scratch"):
        load(trace(write, x)).run([x])
    assert_close(small.run([x])[0], x.exp())


@linux_only
def test_scratch_is_reused_without_page_faults_and_freed_with_its_program():
    if "libasan" in Path("/proc/self/maps").read_text():
        pytest.skip("the sanitizer holds on to freed memory")

    def write(b, x):
        large = b.unary("exp", b.broadcast(x, (4096, 4096)))
        return [b.slice(large, 0, row, 1) for row in (0, 1)]

    x, inputs = sample(4096), block_inputs(torch.float32)
    executable, small = load(trace(write, x)), load(trace(block, *inputs))
    with threads(1):
        executable.run([x]), small.run(inputs)
        before, faults = resident_bytes(), resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(3):
            executable.run([x])
        assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - faults < 30
        for _ in range(1000):
            small.run(inputs)
    assert resident_bytes() - before < 1 << 20
    del executable
    assert before - resident_bytes() > 60 << 20


def test_a_profile_has_every_step_with_its_arithmetic():
    x, weight = sample(5, 7), sample(3, 7)
    run = load(trace(lambda b, x, weight: b.unary("sin", linear(b, x, weight)), x, weight)).run
    with profile() as timings:
        run([x, weight])
    run([x, weight])
    assert timings.flops == {"matmul": 2 * 5 * 7 * 3, "elementwise": 0}
    assert all(seconds > 0 for seconds in timings.seconds.values())
