"""No edit gives a stale result, in the same process or the next, and code that is not edited keeps its warm start."""

from tests.core import edits
from tests.core.edit_kinds import KINDS


def test_each_kind_of_edit_at_a_random_place():
    assert edits.failures(count=len(KINDS), seed=0) == []


def test_a_question_that_only_a_nested_function_asks(tmp_path):
    case = ("abc", "in a container", "a nested function", False)
    edits.first_process("nested_abc", case, tmp_path)
