"""An index out of range is an error on every target, and the next call works."""

import pytest
import torch
import torch.nn.functional as F

from tests.lowering.harness import TARGETS, compare, load, lowered

X, GOOD = torch.randn(5, 3), torch.tensor([4, 0, 2])
# Each function, and whether it counts a negative index from the end.
FUNCTIONS = {
    "gather": (lambda x, i: x.gather(0, i[None]), False),
    "scatter": (lambda x, i: x.scatter(0, i[None], x[:1]), False),
    "scatter_add": (lambda x, i: x.scatter_add(0, i[None], x[:1]), False),
    "index_select": (lambda x, i: x.index_select(0, i), False),
    "index_select of columns": (lambda x, i: x.t().index_select(1, i), False),
    "embedding": (lambda x, i: F.embedding(i, x), False),
    "one_hot": (lambda x, i: F.one_hot(i, 5), False),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:3]), False),
    "index": (lambda x, i: x[i], True),
    "index_put": (lambda x, i: x.index_put((i,), x[0]), True),
    "index_put in place": (lambda x, i: x.index_put_((i,), torch.ones(3)) * 2, True),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_index_out_of_range(name, target):
    function, wraps = FUNCTIONS[name]
    case = lowered(function, X, GOOD)
    run = load(target, case.program).run
    for bad in (5, -6 if wraps else -1, 2**32, -(2**63)):
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            run([X.clone(), torch.tensor([4, bad, 2])])
    inputs = [X.clone(), GOOD]
    compare(case, [*run(inputs), *inputs])


@pytest.mark.parametrize("target", TARGETS)
def test_an_integer_divided_by_zero(target):
    run = load(target, lowered(torch.floor_divide, GOOD, GOOD + 1).program).run
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run([GOOD, GOOD])
