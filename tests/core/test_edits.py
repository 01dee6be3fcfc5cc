"""No edit gives a stale result, in the same process or the next, and code that is not edited keeps its warm start."""

from tests.core import edits
from tests.core.edit_kinds import KINDS


def test_each_kind_of_edit_at_a_random_place():
    assert edits.failures(count=len(KINDS), seed=0) == []
