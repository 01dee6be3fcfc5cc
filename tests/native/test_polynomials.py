"""The arithmetic on symbolic sizes, and the arena's offsets, against Python's on numbers."""

import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from accelshim.compiler.program.expression import evaluate
from accelshim.compiler.program.polynomial import parse, quotient
from accelshim.compiler.targets.native.building.arena import lay_out
from accelshim.compiler.targets.native.ir.cases import at_most, every_case
from accelshim.compiler.targets.native.ir.views import Buffer
from tests.native.harness import A, B

FORMS = ["({} + {})", "({} - {})", "({} * {})", "({} // (1 + ({})**2))", "({} // 6 + {} % 4)", "min({}, {})"]
FORMS += ["max({}, -{})", "floor({} / 4 + 0.5 * {})", "({} if s0 > 2 else {})"]
TEXTS = st.recursive(
    st.sampled_from(["s0", "s1", "1", "2", "3", "8"]),
    lambda inner: st.builds(str.format, st.sampled_from(FORMS), inner, inner),
    max_leaves=6,
)
SCOPES = st.fixed_dictionaries({"s0": st.integers(1, 40), "s1": st.integers(1, 40)})


@settings(max_examples=200)
@given(TEXTS, TEXTS, SCOPES)
def test_a_polynomial_has_the_value_of_its_expression(text, other, scope):
    size = parse(text)
    assert evaluate(repr(size), scope) == evaluate(text, scope)
    assert parse(other) == 0 or quotient(size * parse(other), parse(other)) == size


def test_equal_sizes_are_seen_to_be_equal():
    assert parse("(s0 - 1) // 2 + 1") == parse("(2*s0 + 2) // 4")
    assert parse("(s0*s1 + s1) // (s0 + 1)") == B and parse("s0 + s1 - s0 - s1") == 0
    assert quotient(A + 1, A) is None and A != B


def test_cases_cover_all_sizes_once_and_none_is_impossible():
    cases = list(every_case(lambda: (at_most(A, 4), at_most(2 * A * B, 9), at_most(A, 8), at_most(16 * B, 12))))
    seen = set()
    for a, b in itertools.product(range(1, 12), repeat=2):
        (answers,) = (found for when, found in cases if all(evaluate(each, {"s0": a, "s1": b}) for each in when))
        assert answers == (a <= 4, 2 * a * b <= 9, a <= 8, False)
        seen.add(answers)
    assert len(seen) == len(cases)


NUMELS = st.sampled_from([5, 4096, A, 64 * A, 3 * B, A * B, 16 * (A + B), 41 - A, (A + 1) // 2])


@settings(max_examples=100)
@given(st.lists(st.tuples(NUMELS, st.integers(0, 6), st.integers(0, 3)), max_size=10), SCOPES)
def test_buffers_that_live_together_do_not_overlap_at_any_sizes(buffers, scope):
    spans = {Buffer(torch.float32, numel): (first, first + length) for numel, first, length in buffers}
    offsets, total = lay_out(spans)
    starts = {buffer: evaluate(repr(offset), scope) for buffer, offset in offsets.items()}
    ends = {buffer: start + 4 * evaluate(repr(buffer.numel), scope) for buffer, start in starts.items()}
    assert all(start % 64 == 0 and 0 <= start < ends[x] <= evaluate(repr(total), scope) for x, start in starts.items())
    for x, y in itertools.combinations(spans, 2):
        if spans[x][0] <= spans[y][1] and spans[y][0] <= spans[x][1]:
            assert ends[x] <= starts[y] or ends[y] <= starts[x]
