import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from accelshim.base.options import Options
from accelshim.compiler import arithmetic
from accelshim.compiler.lowering.complex_numbers import COMPLEX_RULES
from accelshim.compiler.lowering.registry import RULES
from accelshim.compiler.program import serialize
from tests.lowering.harness import EVERYTHING, TARGETS, lowered, mismatches, run_together
from tests.lowering.operands import FORMS, N, make
from tests.lowering.rows import ROWS

aten = torch.ops.aten
# Tracing never leaves these two in a graph, but a pass may.
SWAPS = {"infinite": {aten.view.default: aten.reshape.default, aten.alias.default: aten.detach.default}}


@functools.cache
def cases(family):
    found = []
    for number, (function, *operands) in enumerate(ROWS[family]):
        line = getattr(getattr(function, "__code__", None), "co_firstlineno", "")
        for form in FORMS:
            if form != "empty" or any(N in operand.shape for operand in operands):
                torch.manual_seed(number)
                name = f"row {number} ({function.__name__} {line}), {form}"
                found.append(
                    lowered(function, *(make(operand, form) for operand in operands), name=name, swaps=SWAPS.get(form))
                )
    return found


def share(found):
    """Each row empty, and in one other form. Strides matter least: XLA's inputs are made dense for it."""
    rows = itertools.groupby(found, lambda case: case.name.partition(",")[0])
    return [case for n, (_, row) in enumerate(rows) for at, case in enumerate(row) if at in ((1, 2, 1, 0)[n % 4], 3)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("family", ROWS)
def test_rows_match_eager(family, target):
    assert not [(case.name, case.calls) for case in cases(family) if case.calls]
    assert not mismatches(target, cases(family) if EVERYTHING or target != "stablehlo" else share(cases(family)))


def test_every_rule_has_a_row():
    used = {op for family in ROWS for case in cases(family) for op in case.overloads}
    own = [op for op in (*RULES, *COMPLEX_RULES) if not isinstance(op, str)]  # the others run in test_models.py
    assert {str(op) for op in own if op not in used} <= {"accelshim.unpack.default"}  # tests/weights has that one


def test_every_row_survives_being_stored():
    for program in (case.program for family in ROWS for case in cases(family)):
        assert serialize.loads(serialize.dumps(program)).text == program.text


@pytest.mark.parametrize("left", [(), ("linear", "convolution")])
def test_arithmetic_is_counted_as_torch_counts_it_in_ops_and_in_calls(left):
    def function(x, weight, image, kernel):
        return F.linear(x, weight), F.conv2d(image, kernel), F.conv_transpose2d(image, kernel, stride=2)

    tensors = torch.randn(5, 7), torch.randn(3, 7), torch.randn(1, 2, 6, 6), torch.randn(2, 2, 3, 3)
    with FlopCounterMode(display=False) as counter:
        function(*tensors)
    case = lowered(function, *tensors, options=Options(leave_on_aten=[getattr(torch.ops.aten, name) for name in left]))
    assert arithmetic.of_program(case.program) == arithmetic.of_graph(case.graph) == counter.get_total_flops()
    built = arithmetic.formula(op for op in case.program.ops if op.kind != "call")
    assert built == str(0 if left else counter.get_total_flops())


@pytest.mark.parametrize("target", TARGETS)
def test_a_cast_to_float8_and_back_rounds_as_eager_does_without_that_type(target):
    def function(x):
        return x.to(torch.float8_e4m3fn)[None].float(), x.bfloat16().to(torch.float8_e4m3fn).float()

    every_half = torch.arange(-(2**15), 2**15).short().view(torch.float16).float()  # every tie is among these
    x = torch.cat([every_half, every_half.nextafter(every_half * 2), every_half.nextafter(every_half / 2)])
    case = lowered(function, x)
    assert all(result.dtype is not torch.float8_e4m3fn for op in case.program.ops for result in op.results)
    (results,) = run_together(target, [case])
    torch.testing.assert_close(list(results[:2]), case.expected[:2], rtol=0, atol=0, equal_nan=True)
