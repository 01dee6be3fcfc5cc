"""What a caller sees of a binary for all sizes: the report's builds, and the sizes that need one of their own."""

import pytest

from accelshim.base.errors import ForbiddenError
from accelshim.base.ledger import Ledger
from accelshim.base.options import Options
from accelshim.compiler.backend import Compiler
from accelshim.compiler.build_queue import BuildQueue
from accelshim.compiler.capture.binding import Binding
from tests.native.harness import CPU, A, B, arguments, assert_close, reference, trace_symbolic
from tests.native.test_sizes import conv, linear

LAYER = trace_symbolic(lambda b, x, weight: b.unary("tanh", linear(b, x, weight)), (A, B, 8), (4, 8))


class Graph:
    def __init__(self, program, **options):
        self.program, self.compiler = program, Compiler(Options(strict=True, **options), Ledger())
        arity = 3 + len(program.inputs)
        binding = Binding(arity, {f"_{n}": n for n in range(3)}, [], [], [["tensor", arity]])
        self.compiled = self.compiler.adopt(binding, program, {}, self.compiler.target(CPU)[1])

    def check(self, *sizes, queue=None):
        fixed = self.program.specialize(sizes)
        args = [*sizes, *arguments(fixed)]
        loaded = self.compiled.loaded(args, "layer", queue)
        assert not loaded.fallbacks
        assert_close(self.compiled.run(loaded, args)[0], reference(fixed, args[3:])[0][0])
        return loaded

    @property
    def binaries(self):
        return self.compiler.ledger.totals["builds"] + self.compiler.ledger.totals["cache_hits"]


@pytest.mark.parametrize(("target", "share", "binaries"), [("native", "ours", 1), ("torch", "torch_target", 0)])
def test_new_sizes_need_no_build_and_have_their_own_flops(target, share, binaries):
    graph = Graph(LAYER, target=target)
    assert not graph.compiled.is_loaded([2, 3, 0])
    graph.check(2, 3, 0)
    graph.compiler.forbidden = True
    for length in range(1, 80):
        assert graph.compiled.is_loaded([1, length, 0])
        assert graph.check(1, length, 0).flops == {share: 2 * length * 8 * 4}
    assert graph.binaries == binaries


def test_an_empty_input_gets_a_build_of_its_own():
    graph = Graph(LAYER, target="native")
    graph.check(2, 3, 0)
    graph.check(2, 0, 0)
    graph.check(5, 1, 0)
    assert graph.binaries == 2 and not graph.compiler.ledger.notes


def test_a_program_that_needs_numbers_is_built_for_each_size_and_says_so():
    program = trace_symbolic(lambda b, x, w: conv(b, x, w, 2, 0, transposed=True), (1, 4, 5, 5), (4, 4, A, A))
    graph = Graph(program, target="native")
    graph.check(2, 0, 0)
    graph.check(3, 0, 0)
    assert graph.binaries == 2 and not graph.compiled.is_loaded([4, 0, 0])
    assert "built for each set of sizes" in str(graph.compiler.ledger.notes)


def test_a_queue_builds_once_for_all_the_sizes_that_it_was_given(tmp_path):
    Graph(LAYER, target="native").check(2, 3, 0)  # so that no C is compiled again
    graph, queue = Graph(LAYER, target="native", cache_dir=tmp_path), BuildQueue()
    graph.compiler.forbidden = True
    with pytest.raises(ForbiddenError):
        graph.check(2, 3, 0)
    graph.compiler.forbidden = False
    graph.check(2, 3, 0, queue=queue)
    graph.check(2, 5, 0, queue=queue)
    assert graph.binaries == 0
    assert queue.run() == [{"ours": 2 * rows * 8 * 4} for rows in (6, 10)]
    graph.check(7, 7, 0)
    assert graph.compiler.ledger.totals["builds"] == 1
