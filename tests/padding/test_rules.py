"""Each rule against eager, with poison in the padding. `x` is [2, n, 4], `y` is [2, m, 4] and `ids` is [2, n]."""

import pytest
import torch
import torch.nn.functional as F

from accelshim.compiler.padding.padder import NotProvenError
from tests.padding.harness import Traced, dynamic

TABLE, KERNEL = torch.arange(12.0).reshape(3, 4), torch.arange(48.0).reshape(4, 4, 3).sin()


def attend(x, y, **settings):
    return F.scaled_dot_product_attention(x[:, None], y[:, None], y[:, None].cos(), **settings)


def visible(x, y):
    return (x[:, None, :, :1] + y[:, None, None, :, 0]) > 0.5


def written(x, y, ids):
    x = x.clone()
    x[:, 1::2] = 7.0
    x[:, -2:] = y[:, :2]
    return x


CASES = {
    "integer division": lambda x, y, ids: (ids // (ids + 1), 7 % (ids + 1), ids.fmod(ids + 2), ids // -1),
    "sizes as numbers": lambda x, y, ids: (x * x.shape[1], ids + y.shape[1], x / y.shape[1] ** 0.5),
    "iota": lambda x, y, ids: torch.arange(y.shape[1], y.shape[1] + x.shape[1]),
    "broadcast": lambda x, y, ids: (x[:, :, None] * y[:, None]).permute(2, 0, 3, 1),
    "reshape": lambda x, y, ids: (x.reshape(2, -1, 2, 2) + 1, x.reshape(2, -1) + 1, x.reshape(2, -1, 2) + 1),
    "reshape across padding": lambda x, y, ids: (x.reshape(-1, 4).cumsum(0).view(x.shape), x.mT.flatten() + 1),
    "slice": lambda x, y, ids: (
        x[:, -1] + 1,
        x[:, -2:] + 1,
        x[:, 1::2] + 1,
        x[:, :-1] + 1,
        x[:, x.shape[1] // 2 :] + 1,
    ),
    "update_slice": written,
    "cat": lambda x, y, ids: (torch.cat([x, y, x[:, :1], x], 1), torch.cat([x[:, :2], y], 1), torch.cat([x, x], 2)),
    "pad": lambda x, y, ids: (F.pad(x, (1, 0, 2, 3), value=5.0), F.pad(x, (0, 0, y.shape[1], 0))),
    "flip": lambda x, y, ids: (x.flip(1, 2), x.roll(1, 1)),
    "reduce": lambda x, y, ids: (x.sum(1), x.mean((1, 2)), x.prod(1), x.amax(1), x.amin(1), x.argmax(1), x.argmin(1)),
    "reduce integers": lambda x, y, ids: (ids.amax(1), ids.amin(1), (ids > 1).any(1), (ids >= 0).all(1)),
    "cumsum and softmax": lambda x, y, ids: (x.cumsum(1), x.softmax(1), x.softmax(2), x.log_softmax(1)),
    "norms": lambda x, y, ids: (F.layer_norm(x, [4]), F.layer_norm(x.mT, [x.shape[1]]), F.rms_norm(x.mT, [x.shape[1]])),
    "sort": lambda x, y, ids: (x.sort(1), ids.sort(dim=1, descending=True, stable=True), x.topk(2, 1), x.topk(2, 2)),
    "index": lambda x, y, ids: (F.embedding(ids, TABLE), y[:, ids - 2], y.gather(1, ids[..., None])),
    "index_put": lambda x, y, ids: x.index_copy(1, torch.arange(x.shape[1] - 1), x[:, 1:]),
    "index_put, accumulating": lambda x, y, ids: (y.index_add(1, ids[0], x), TABLE.index_add(0, ids[0], x[0])),
    "matmul": lambda x, y, ids: (x @ TABLE.T, x @ y.mT @ y),
    "conv": lambda x, y, ids: (F.conv1d(x.mT, KERNEL, padding=2, stride=2), F.conv_transpose1d(x.mT, KERNEL, stride=2)),
    "attention": lambda x, y, ids: (attend(x, y), attend(x, y, is_causal=True), attend(x, x, is_causal=True)),
    "masked attention": lambda x, y, ids: (
        attend(x, y, attn_mask=visible(x, y)),
        attend(x, y, attn_mask=torch.where(visible(x, y), 0.0, torch.finfo().min)),
    ),
}


def arguments(n, m):
    x, y, ids = torch.randn(2, n, 4), torch.randn(2, m, 4), torch.randint(3, (2, n))
    return dynamic(x, 1), dynamic(y, 1), dynamic(ids, 1)


@pytest.mark.parametrize("name", CASES)
def test_a_rule(name):
    torch.manual_seed(0)
    traced = Traced(CASES[name], poisoned=True)
    for n, m in [(7, 9), (11, 6), (16, 16), (9, 20)]:
        args = arguments(n, m)
        torch.testing.assert_close(traced(*args), CASES[name](*args))
    assert traced.buckets


def test_a_size_is_not_rounded_to_half_precision():
    x = dynamic(torch.randn(257).bfloat16(), 0)
    assert torch.equal(Traced(lambda x: x * x.shape[0], poisoned=True)(x), x * 257)


@pytest.mark.parametrize("position", [5, -6])
def test_an_index_into_the_padding_is_out_of_bounds(position):
    with pytest.raises(IndexError):
        Traced(lambda x, i: x[i], poisoned=True)(dynamic(torch.randn(5), 0), torch.tensor([position]))


def test_an_op_with_no_rule_is_refused_by_name_and_line():
    def normalize(x):
        return F.group_norm(x.mT, 2, TABLE[0], TABLE[1])

    with pytest.raises(NotProvenError, match=r"group_norm at .*test_rules.py:\d+"):
        Traced(normalize)(arguments(5, 7)[0])
    with pytest.raises(NotProvenError, match=r"aten\.median"):
        Traced(lambda x: x.median(1).values)(arguments(5, 7)[0])
