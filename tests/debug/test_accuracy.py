import threading

import pytest
import torch
import torch.nn.functional as F

from accelshim import enable_accel
from accelshim.base.compare import worst_difference
from accelshim.base.errors import OptionError
from accelshim.debug import AccuracyError, check_accuracy
from accelshim.dispatch import observe
from tests.cli.support import python
from tests.passes.models import Block, Stack, gelu_becomes_relu, rows


class Counting(Block):
    """Writes to a buffer, and draws random numbers."""

    def __init__(self, between):
        super().__init__(between)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total.add_(self.between(x).sum())
        return self.second(self.first(x)) + torch.rand_like(x)


def test_a_sound_model_passes_and_nothing_is_written(tmp_path):
    model = enable_accel(Stack(F.silu, F.gelu), strict=True)
    with check_accuracy(tmp_path / "cases") as errors:
        result = model(rows())
    assert list(errors) == ["Stack.blocks.0", "Stack.blocks.1"]
    assert max(errors.values()) < 1e-6
    assert torch.equal(result, model(rows()))
    assert not list(tmp_path.iterdir())


def test_rounding_in_bfloat16_is_no_difference(tmp_path):
    model = enable_accel(Stack().to(torch.bfloat16), strict=True)
    with check_accuracy(tmp_path) as errors, torch.inference_mode():
        model(rows().bfloat16())
    assert 1e-4 < errors["Stack.blocks.0"] < 1e-2


def test_a_wrong_pass_is_caught_in_the_first_region_it_spoils_and_the_script_reproduces_it(tmp_path):
    model = enable_accel(Stack(F.silu, F.gelu, F.gelu), passes_before=[gelu_becomes_relu], strict=True)
    with pytest.raises(AccuracyError, match="relative error") as caught, check_accuracy(tmp_path / "my cases"):
        model(rows())
    assert caught.value.where == "Stack.blocks.1"
    assert not observe.OBSERVERS

    lines = python("-c", _TWICE, caught.value.script, cwd=tmp_path).splitlines()
    assert lines[0].removeprefix("Stack.blocks.1: ") in str(caught.value)
    assert lines[1::2] == ["exit 1", "exit 0"]


# The script as it was written, and then with the wrong pass taken out.
_TWICE = """
import pathlib, sys
source = pathlib.Path(sys.argv[1]).read_text()
for text in (source, source.replace('= case["options"]', '= case["options"] | {"passes_before": []}')):
    try:
        exec(text, {"__file__": sys.argv[1]})
    except SystemExit as stop:
        print("exit", stop.code)
"""


def test_checking_changes_neither_buffers_nor_random_numbers(tmp_path):
    model, twin = enable_accel(Stack(block=Counting)), Stack(block=Counting)
    torch.manual_seed(0)
    with check_accuracy(tmp_path) as errors:
        ours = [model(rows()) for _ in range(2)]
    torch.manual_seed(0)
    torch.testing.assert_close(ours, [twin(rows()) for _ in range(2)])
    torch.testing.assert_close(model.blocks[0].total, twin.blocks[0].total)
    assert errors


def test_a_wrong_write_to_a_buffer_is_caught(tmp_path):
    model = enable_accel(Stack(block=Counting), passes_before=[gelu_becomes_relu])
    with pytest.raises(AccuracyError, match=r"buffers\['total'\]"), check_accuracy(tmp_path):
        model(rows())


def test_a_folder_that_cannot_be_made_does_not_hide_the_difference(tmp_path):
    (tmp_path / "file").touch()
    model = enable_accel(Stack(), passes_before=[gelu_becomes_relu])
    with pytest.raises(AccuracyError, match=r"relative error.*No script") as caught, check_accuracy(tmp_path / "file"):
        model(rows())
    assert caught.value.script is None


def test_other_threads_are_checked_too(tmp_path):
    model = enable_accel(Stack())
    with check_accuracy(tmp_path) as errors:
        (thread := threading.Thread(target=model, args=[rows()])).start()
        thread.join()
    assert list(errors) == ["Stack.blocks.0"]


def test_the_tolerance_is_the_caller_s(tmp_path):
    model = enable_accel(Stack(), passes_before=[gelu_becomes_relu])
    with check_accuracy(tmp_path, tolerance=1) as errors:
        model(rows())
    assert errors["Stack.blocks.0"] > 1e-3
    with pytest.raises(OptionError, match="not negative"), check_accuracy(tolerance=-1):
        pass


@pytest.mark.parametrize(
    ("ours", "theirs", "agree"),
    [
        ([1.0, torch.nan, torch.inf], [1.0, torch.nan, torch.inf], True),
        ([1.0, torch.nan], [1.0, 2.0], False),
        ([1.0, 2.0], [1.0, torch.nan], False),
        ([1.0, -torch.inf], [1.0, torch.inf], False),
        ([1.0], [1.0, 1.0], False),
        ([10**9], [10**9 + 1], False),
        ([1.0], [0.0], False),
    ],
)
def test_what_counts_as_a_difference(ours, theirs, agree):
    difference = worst_difference({"x": torch.tensor(ours)}, {"x": torch.tensor(theirs)}, None)
    assert (difference.excess <= 1) == agree
