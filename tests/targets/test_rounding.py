"""In half precision a value is rounded before anything decides on it, and only then."""

import pytest
import torch
import torch.nn.functional as F

from tests.lowering.harness import TARGETS, lowered
from tests.targets.support import compiled

HALVES = [torch.float16, torch.bfloat16]


def whole_numbers(*shape, dtype, most):
    """Sums of their products are exact in float32, so any difference from eager is one of rounding."""
    return torch.randint(-most, most + 1, shape).to(dtype)


DECISIONS = {
    "isinf": lambda y: (y * 64).isinf(),
    "isfinite after widening": lambda y: ((y * 64).float() / 64).isfinite(),
    "an overflow on the way": lambda y: (y * 64 / 64).isinf(),
    "nan_to_num": lambda y: torch.nan_to_num(y * 64),
    "top-k threshold": lambda y: (y >= y.topk(2).values[:, -1:]).sum(-1),
    "kept beside the comparison": lambda y: torch.where(y > 1000.0, y - 1000, 0),
    "through views": lambda y: torch.cat([y.T, -y.T]).reshape(-1)[::3] == 1024,
    "equal to the maximum": lambda y: y == y.amax(-1, keepdim=True),
    "sort": lambda y: (y + 8000).sort(stable=True).indices,
    "argmax": lambda y: (y + 30000).argmax(-1),
    "floor": lambda y: (y * 0.375).floor(),
    "round": lambda y: (y * 0.125 + 0.5).round(),
    "floor division": lambda y: torch.div(y * 3, 64, rounding_mode="floor"),
    "remainder": lambda y: (y * 3) % 16.01,
    "sign": lambda y: (y + 30000 - 30000).sign(),
    "to integers": lambda y: (y * 3).long(),
    "to bool": lambda y: (y + 30000 - 30000).bool(),
    "bucketize": lambda y: torch.bucketize(y * 3, torch.arange(-4096, 4096, 32).to(y.dtype)),
    "threshold": lambda y: F.threshold(y + 8000, 8192.0, 0.0),
}


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("target", TARGETS)
def test_decisions_after_an_epilogue_are_eager_s(target, dtype):
    def decide(x, weights, bias):
        return {
            name: f(F.linear(x, w, bias).relu() + x) for (name, f), w in zip(DECISIONS.items(), weights, strict=True)
        }

    x, bias = whole_numbers(96, 16, dtype=dtype, most=40), whole_numbers(16, dtype=dtype, most=99)
    weights = [whole_numbers(16, 16, dtype=dtype, most=40) for _ in DECISIONS]  # one each, so that they share no value
    ours, eager = compiled(decide, target)(x, weights, bias), decide(x, weights, bias)
    assert [name for name in DECISIONS if not torch.equal(ours[name], eager[name])] == []


@pytest.mark.parametrize("target", TARGETS)
def test_a_decision_agrees_with_the_value_that_is_returned(target):
    def decide(image, kernel, q):
        results = F.silu(F.conv2d(image, kernel)), F.scaled_dot_product_attention(q, q, q), F.layer_norm(q, (16,))
        return [(y, y >= 0.5, y.argmax(-1)) for y in results]

    inputs = [torch.randn(shape).bfloat16() for shape in [(2, 4, 32, 32), (8, 4, 3, 3), (2, 4, 128, 16)]]
    for y, above, best in compiled(decide, target)(*inputs):
        assert torch.equal(above, y >= 0.5)
        assert torch.equal(best, y.argmax(-1))


def roundings(function, *tensors):
    ops = lowered(function, *tensors).program.ops
    return sum(op.kind == "cast" and op.operands[0].dtype == op.results[0].dtype for op in ops)


def test_nothing_else_is_rounded():
    x = torch.randn(4, 4).bfloat16()
    assert roundings(lambda x: F.leaky_relu(x @ x * 3).clamp(-1, 1) + torch.ones_like(x * 2, dtype=torch.long), x) == 0
    assert roundings(lambda x: torch.where(x.T > 0, x, -1.0).abs().amax(0) < 1, x) == 0
    assert roundings(lambda x: (F.silu(x * 3) @ x).argmax(-1), x) == 1
    assert roundings(lambda x: (x * 3).floor(), x.float()) == 0
