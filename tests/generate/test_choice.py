"""Choosing the next token gives stock's scores and tokens, and leaves the generator as stock does."""

import collections
import threading
from unittest import mock

import pytest
import torch
import transformers
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from accelshim._torch_private import generators
from accelshim.adapters.generate.choice import kernels, picking, processors, shortcuts
from tests.generate.models import compiled, generate, pair, prompt, report

SHAPES = [(1, 1), (3, 2), (2, 31), (5, 97), (2, 313), (2, 49_153)]
SAMPLING = {"do_sample": True, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3, "temperature": 1.5}


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def kinds_of_scores(shape):
    scores = torch.randn(shape, generator=seeded()) * 3
    few = scores.bfloat16().float().masked_fill(scores < scores.amax(-1, keepdim=True) - 3, -torch.inf)
    return [scores, scores.bfloat16().float(), (scores / 4).round(), scores * 0, scores * 40, few]


def bad_scores():
    for value, where in [(torch.nan, [5, 40]), (torch.inf, [5, 40]), (-torch.inf, slice(None))]:
        scores = torch.randn(2, 97, generator=seeded())
        scores[1, where] = value
        yield scores


def some_processors():
    return [
        *(RepetitionPenaltyLogitsProcessor(1.3, skip) for skip in (None, 2, 50)),
        TemperatureLogitsWarper(0.7),
        *(TopKLogitsWarper(k) for k in (1, 50)),
        *(TopPLogitsWarper(p) for p in (0.0, 0.5, 0.95, 1.0)),
        TopPLogitsWarper(0.3, filter_value=9.0, min_tokens_to_keep=40),
        *(MinPLogitsWarper(p) for p in (0.0, 0.05, 1.0)),
    ]


@pytest.fixture(scope="module")
def models():
    return pair("llama")


@pytest.fixture
def ran(monkeypatch):
    """How often each kernel has run."""
    counts, c = collections.Counter(), kernels.load()
    assert picking.can_draw() and all(map(processors.shortcut_for, processors.SHORTCUTS))
    for name, kernel in list(vars(c).items()):
        if callable(kernel):
            monkeypatch.setattr(c, name, lambda *args, name=name, kernel=kernel: counts.update([name]) or kernel(*args))
    return counts


def assert_stocks(models, inputs, **settings):
    model, twin = models
    with compiled(model):
        ours, state = generate(model, inputs, **settings), torch.get_rng_state()
    theirs = generate(twin, inputs, **settings)
    assert torch.equal(ours.sequences, theirs.sequences) and torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close((ours.logits, ours.scores), (theirs.logits, theirs.scores), atol=1e-4, rtol=0)
    return ours


@pytest.mark.parametrize("shape", SHAPES)
def test_a_shortcut_gives_its_processors_scores(shape):
    ids = torch.randint(shape[1], (shape[0], 9), generator=seeded()).repeat(1, 2)
    for scores in kinds_of_scores(shape):
        for processor in some_processors():
            assert processors.shortcut_for(type(processor))(processor, ids, ours := scores.clone())
            assert torch.equal(ours, processor(ids, scores)), (processor, vars(processor))


def test_bad_scores_and_ids_get_what_the_processor_gives():
    ids = torch.tensor([[5, 6], [5, 6]])
    for scores in bad_scores():
        for processor in some_processors():
            ours = shortcuts._Processors([processor])(ids, scores)
            torch.testing.assert_close(ours, processor(ids, scores), atol=0, rtol=0, equal_nan=True)
    with pytest.raises(RuntimeError, match="out of bounds"):
        shortcuts._Processors([RepetitionPenaltyLogitsProcessor(1.3)])(-ids, scores)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_draw_is_multinomials(shape):
    assert picking.can_draw()
    ours, theirs = seeded(), seeded()
    for scores in kinds_of_scores(shape) * (20 if shape[1] < 1000 else 2):
        probabilities = scores.softmax(-1)
        assert torch.equal(picking.draw(probabilities, ours), torch.multinomial(probabilities, 1, generator=theirs))
        assert torch.equal(ours.get_state(), theirs.get_state())
        assert torch.rand(1, generator=ours) == torch.rand(1, generator=theirs)  # so that a pair of words is split


def test_argmax_takes_the_first_maximum_or_nan():
    for scores in (*kinds_of_scores((3, 97)), *bad_scores()):
        for dim in (-1, 0):
            torch.testing.assert_close(picking.argmax(scores, dim=dim), scores.argmax(dim))


def test_bad_probabilities_raise_stocks_error_and_draw_nothing():
    state = torch.get_rng_state()
    for weights in (*(scores.abs() for scores in bad_scores()), torch.arange(-1.0, 40)[None], torch.zeros(2, 40)):
        with pytest.raises(RuntimeError, match=r"probability tensor contains|invalid multinomial distribution"):
            picking.multinomial(weights, num_samples=1)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("spread", [0.5, 3])
def test_top_p_where_rounding_decides(ran, spread):
    scores = torch.randn(1, 5000, generator=seeded()) * spread
    for mass in scores.sort().values.softmax(-1).cumsum(-1)[0, 3000::400].tolist():
        for error in (-1e-3, -1e-5, -1e-7, 0, 1e-7, 1e-5, 1e-3):
            processor = TopPLogitsWarper(1 - mass * (1 + error))
            assert torch.equal(shortcuts._Processors([processor])(None, scores), processor(None, scores))
    assert 0 < ran["sorted_top_p"] < ran["top_p"]


def test_no_draw_of_another_thread_is_lost_or_repeated():
    shared, alone, probabilities = seeded(), seeded(), torch.zeros(1, 20_000).softmax(-1)
    other = threading.Thread(target=lambda: [torch.rand(20_000, generator=shared) for _ in range(200)])
    other.start()
    for _ in range(200):
        picking.draw(probabilities, shared)
    other.join()
    for _ in range(200):
        torch.rand(3 * 20_000, generator=alone)
    assert torch.equal(shared.get_state(), alone.get_state())


def test_the_check_of_the_generator_draws_nothing_and_refuses_another_layout(monkeypatch):
    state, size = torch.get_rng_state(), kernels.load().mutex_bytes
    assert picking.can_draw.__wrapped__() and torch.equal(state, torch.get_rng_state())
    assert not any(map(generators.is_laid_out, (0, size - 8, size + 8)))
    monkeypatch.setattr(torch, "multinomial", lambda probabilities, *_, **__: probabilities.argmax(-1, keepdim=True))
    assert not picking.can_draw.__wrapped__()


def test_a_sort_with_another_order_of_ties_has_no_shortcut(monkeypatch):
    sort = torch.sort
    monkeypatch.setattr(torch, "sort", lambda x, descending: [each.flip(-1) for each in sort(x, descending=True)])
    assert processors.shortcut_for.__wrapped__(TopPLogitsWarper) is None


@pytest.mark.parametrize("settings", [{}, {"top_k": 0, "min_p": 0.1}, {"min_new_tokens": 6, "eos_token_id": 7}])
def test_sampling_gives_stocks_tokens(models, ran, settings):
    assert_stocks(models, prompt(9, 4, 6), **SAMPLING | settings)
    assert {ran[name] for name in ("penalize", "divide", "min_p" if "min_p" in settings else "top_k", "draw")} == {6}
    assert ran["top_p"] == 3 * 6


def test_greedy_rows_stop_where_stocks_do(models):
    ends = generate(models[1], inputs := prompt(9, 4, 6)).sequences[:, 9:].diagonal(1).tolist()
    with (
        mock.patch.object(
            shortcuts._Criteria, "__call__", autospec=True, side_effect=shortcuts._Criteria.__call__
        ) as stops,
        mock.patch.object(picking, "argmax", wraps=picking.argmax) as picks,
    ):
        tokens = len(assert_stocks(models, inputs, eos_token_id=ends).logits)
    assert stops.call_count == picks.call_count == tokens < 6


def test_the_users_code_sees_plain_tensors_that_stay_as_they_were(models, ran):
    seen = []

    def processor(input_ids, scores):
        seen.append((scores, scores.clone()))
        return scores

    def criterion(input_ids, scores):
        seen.extend((each, each.clone()) for each in (input_ids, *scores))
        return torch.zeros(len(input_ids), dtype=torch.bool)

    own = {"logits_processor": [processor], "stopping_criteria": [criterion]}
    processor.__call__ = processor  # transformers reads this signature
    assert_stocks(models, prompt(9, 4, 6), **SAMPLING, **own, output_scores=True)
    assert all(type(kept) is torch.Tensor and torch.equal(kept, copy) for kept, copy in seen)
    assert (ran["top_p"], ran["draw"]) == (3 * 6, 6)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *((torch, name) for name in ("multinomial", "argmax", "sort")),
        (torch.nn.functional, "softmax"),
        *((kind, "__call__") for kind in (TopPLogitsWarper, LogitsProcessorList, transformers.MaxLengthCriteria)),
        (transformers.SuppressTokensLogitsProcessor, "__call__"),
    ],
)
def test_a_patch_is_honoured(models, monkeypatch, owner, name):
    settings = {"suppress_tokens": [3], **({} if name == "argmax" else SAMPLING)}
    generate(models[0], prompt(9, 4, 6), **settings)
    stock, seen = getattr(owner, name), []

    def function(*args, **kwargs):
        seen.append(type(args[0]))
        return stock(*args, **kwargs)

    def method(self, input_ids, scores):
        seen.append(type(input_ids))
        return stock(self, input_ids, scores)

    monkeypatch.setattr(owner, name, method if name == "__call__" else function)
    generate(models[0], prompt(9, 4, 6), **settings)
    assert seen == [torch.Tensor] * 6


def test_without_the_kernels_sampling_is_stocks(models, monkeypatch):
    monkeypatch.setattr(kernels, "load", lambda: None)
    monkeypatch.setattr(picking, "can_draw", picking.can_draw.__wrapped__)
    monkeypatch.setattr(processors, "shortcut_for", processors.shortcut_for.__wrapped__)
    assert_stocks(models, prompt(9, 4, 6), **SAMPLING)
    assert "the kernels did not load" in str(report(models[0])["notes"])


def test_a_bad_setting_raises_stocks_error(models):
    with pytest.raises(ValueError, match="`top_p` has to be"):
        generate(models[0], prompt(9, 4, 6), do_sample=True, top_p=-0.5)


def test_a_setting_may_be_a_tensor_with_a_value_for_each_row(models):
    temperature, penalty = TemperatureLogitsWarper(1.0), RepetitionPenaltyLogitsProcessor(1.0)
    temperature.temperature = penalty.penalty = torch.tensor([[0.5], [1.0], [2.0]])
    assert_stocks(models, prompt(9, 4, 6), do_sample=True, logits_processor=[temperature, penalty])
