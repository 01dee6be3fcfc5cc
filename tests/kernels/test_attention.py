import random

import pytest
import torch
import torch.nn.functional as F

from tests.kernels import calls
from tests.kernels.tensors import ALL_THREADS, THREADS, assert_matches, noise


def tensors(rng, batch, heads, kv_heads, queries, keys, depth, value_depth):
    shapes = [
        (heads, queries, depth),
        (kv_heads, keys, depth),
        (kv_heads, keys, value_depth),
        (heads, queries, value_depth),
    ]
    return [noise(rng, (batch, *shape), rng.choice([(0, 1, 2, 3), (0, 2, 1, 3)])) for shape in shapes]


def reference(query, key, value, scale, mask=None, causal=False):
    if mask is not None and mask.dtype != torch.bool:
        mask = mask.double()
    return F.scaled_dot_product_attention(
        query.double(), key.double(), value.double(), mask, is_causal=causal, scale=scale, enable_gqa=True
    )


def some_mask(rng, batch, heads, queries, keys):
    shape = (rng.choice((1, batch)), rng.choice((1, heads)), rng.choice((1, queries)), keys)
    added = noise(rng, shape, rng.choice([(0, 1, 2, 3), (0, 1, 2, 3), (0, 1, 3, 2)]))
    hidden = added < rng.choice((-1, 1.5))
    hidden[..., rng.randint(0, keys) :] = True
    hidden[..., : rng.choice((0, keys // 2))] = True
    return ~hidden if rng.random() < 0.5 else added.masked_fill_(hidden, -torch.inf)


@pytest.mark.parametrize("queries", [(1, 1), (2, 9), (10, 70), (71, 450)], ids=str)
@pytest.mark.parametrize("masking", ["none", "causal", "mask"])
def test_any_sizes_types_and_layouts(run, queries, masking):
    rng = random.Random(f"{queries} {masking}")
    for _ in range(10):
        batch, kv_heads, count, keys = rng.randint(1, 2), rng.randint(1, 2), rng.randint(*queries), rng.randint(1, 300)
        heads, depth = kv_heads * rng.choice((1, 3)), rng.choice((1, 8, 40, 64, 72, 131))
        *inputs, out = tensors(rng, batch, heads, kv_heads, count, keys, depth, rng.choice((depth, depth, 23)))
        mask = some_mask(rng, batch, heads, count, keys) if masking == "mask" else None
        run(calls.attention(*inputs, out, depth**-0.5, mask, masking == "causal"), rng.choice((*THREADS, 64)))
        assert_matches(out, reference(*inputs, depth**-0.5, mask, masking == "causal"))


@pytest.mark.parametrize("masking", ["none", "causal", "mask"])
def test_beams_that_share_their_keys(run, masking):
    rng = random.Random(masking)
    for batch in (2, 5, 11):
        query, key, value, out = tensors(rng, batch, 6, rng.choice((2, 6)), 1, 150, 40, 23)
        inputs = query, key[:1].expand_as(key), value[:1].expand_as(value)
        mask = some_mask(rng, batch, 6, 1, 150) if masking == "mask" else None
        run(calls.attention(*inputs, out, 0.2, mask, masking == "causal"), rng.choice(THREADS))
        assert_matches(out, reference(*inputs, 0.2, mask, masking == "causal"))


@pytest.mark.parametrize("masking", ["none", "causal", "mask"])
def test_rounding_the_weights_costs_no_more_than_their_last_bit(run, masking):
    rng = random.Random(masking)
    for _ in range(12):
        queries, keys, depth = rng.randint(9, 150), rng.randint(1, 300), rng.choice((2, 40, 72, 128, 33))
        value_depth, scale = rng.choice((depth, 23, 131)), rng.choice((1, 1, -1, 0)) * depth**-0.5
        shapes = (2, 2, queries, depth), (2, 1, keys, depth), (2, 1, keys, value_depth)
        query, key, value = (noise(rng, shape, (0, 2, 1, 3), torch.bfloat16, gaps=False) for shape in shapes)
        mask = some_mask(rng, 2, 2, queries, keys) if masking == "mask" else None
        if masking == "causal":
            scale = abs(scale) or 1.0  # torch gives NaN otherwise
        outs = [torch.empty(2, 2, queries, value_depth) for _ in range(2)]
        for out, threads in zip(outs, (1, 3), strict=True):
            run(calls.attention(query, key, value, out, scale, mask, masking == "causal", may_round=True), threads)
        exact, size = (reference(query, key, x, scale, mask, masking == "causal") for x in (value, value.abs()))
        assert ((outs[0] - exact).abs() <= size * 2**-8).all()
        assert torch.equal(*outs)


@pytest.mark.parametrize("queries", [1, 30])
@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(torch.float32).min])
def test_the_unfilled_part_of_a_cache_is_not_read(run, queries, hidden):
    query, key, value, out = tensors(random.Random(0), 1, 6, 2, queries, 400, 64, 64)
    expected = reference(query, key[:, :, :101], value[:, :, :101], 0.1)
    key[:, :, 101:] = value[:, :, 101:] = torch.nan
    mask = torch.full((queries, 400), hidden)
    mask[:, :101] = hidden is False
    run(calls.attention(query, key, value, out, 0.1, mask), 2)
    assert_matches(out, expected)


@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("causal", [False, True])
def test_prompts_that_are_padded_on_the_left(run, hidden, causal):
    """With the lowest float, a padded query weighs alike all the keys that are not in its causal future."""
    query, key, value, out = tensors(random.Random(0), 5, 2, 1, 300, 300, 24, 24)
    real = torch.arange(300) >= torch.tensor([0, 95, 96, 201, 300])[:, None, None, None]
    past = torch.ones(300, 300, dtype=torch.bool).tril()
    mask = real if causal else real & past
    mask = mask if hidden is False else torch.zeros(mask.shape).masked_fill_(~mask, hidden)
    whole = mask if not causal else mask & past if hidden is False else mask.masked_fill(~past, -torch.inf)
    run(calls.attention(query, key, value, out, 0.2, mask, causal), 3)
    assert_matches(out, reference(query, key, value, 0.2, whole))


@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(torch.float32).min])
def test_blocks_of_keys_before_the_first_visible_one_are_not_read(run, hidden):
    query, key, value, out = tensors(random.Random(0), 1, 2, 1, 70, 250, 24, 24)
    expected = reference(query, key[:, :, 200:], value[:, :, 200:], 0.2)
    key[:, :, :192] = value[:, :, :192] = torch.nan
    mask = torch.full((70, 250), hidden)
    mask[:, 200:] = hidden is False
    run(calls.attention(query, key, value, out, 0.2, mask), 2)
    assert_matches(out, expected)


@pytest.mark.parametrize("queries", [1, 30])
def test_a_row_of_the_lowest_float_gives_the_mean_value(run, queries):
    query, key, value, out = tensors(random.Random(0), 1, 1, 1, queries, 200, 16, 16)
    run(calls.attention(query, key, value, out, 0.25, torch.full((200,), torch.finfo(torch.float32).min)), 1)
    assert_matches(out, value.double().mean(2, keepdim=True).expand(out.shape))


@pytest.mark.parametrize("queries", [2, 30])
def test_large_scores_stay_finite_and_nan_stays_in_its_row(run, queries):
    query, key, value, out = tensors(random.Random(1), 1, 2, 2, queries, 200, 16, 16)
    query.round_(), key.round_()  # so that the scores are exact
    query[0, 1, 1, 3] = torch.nan
    run(calls.attention(query, key, value, out, 64.0), 2)
    assert_matches(out, (query.double() @ key.double().mT * 64).softmax(-1) @ value.double())


@pytest.mark.parametrize("sizes", [(0, 20, 5), (1, 0, 5), (1, 1, 0), (1, 20, 0)], ids=str)
def test_empty_sizes(run, sizes):
    batch, queries, keys = sizes
    *inputs, out = tensors(random.Random(0), batch, 2, 1, queries, keys, 8, 8)
    run(calls.attention(*inputs, out, 1.0), 2)
    assert_matches(out, torch.zeros(out.shape, dtype=torch.float64))


@pytest.mark.parametrize(("heads", "queries", "keys"), [(3, 1, 300), (3, 300, 300), (11, 2, 1100)])
def test_the_threads_do_not_change_a_bit(run, heads, queries, keys):
    *inputs, _ = tensors(random.Random(0), 1, heads, 1, queries, keys, 40, 40)
    mask = (torch.arange(keys) // 100 % 7 > 2) if keys > 300 else None  # it hides whole segments of the keys
    outs = [torch.empty(1, heads, queries, 40) for _ in ALL_THREADS]
    for threads, out in zip(ALL_THREADS, outs, strict=True):
        run(calls.attention(*inputs, out, 0.2, mask, causal=queries > 2), threads)
        wide = (x.double().expand(1, heads, -1, -1) for x in inputs)
        assert_matches(
            out,
            torch.nn.functional.scaled_dot_product_attention(
                *wide, mask if mask is None else mask[None], 0, queries > 2, scale=0.2
            ),
        )
        assert torch.equal(out, outs[0])
