"""The 8-bit copies of dense weights that `precision="int8"` keeps."""

import gc

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel, StoppingCriteriaList

from accelshim import disable_accel, enable_accel
from accelshim._torch_private.memory import CAN_READ_MARKED, is_copy_on_write
from accelshim.base.compare import relative_error
from accelshim.compiler.targets.native import cpu
from accelshim.compiler.targets.native.running.copies import NOT_KEPT
from tests.core import weight_edits
from tests.core.twins import report
from tests.core.weight_edits import has_copy, outputs

pytestmark = pytest.mark.skipif(not (CAN_READ_MARKED and cpu.integer_dot()), reason="no copy is kept here")


def test_no_write_to_a_weight_is_missed():
    assert weight_edits.failures(count=2 * len(weight_edits.HANDLES), seed=0) == []


@torch.no_grad()
def test_a_copy_changes_no_bit_and_goes_with_the_compiler():
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=70, n_embd=96, n_layer=1, n_head=2, eos_token_id=None)).eval()
    weight, eager = model.transformer.h[0].mlp.c_fc.weight, outputs(model, decodes=True)[:1]
    enable_accel(model, strict=True, precision="int8")
    first, second = outputs(model, decodes=False)
    assert has_copy(weight) and torch.equal(first, second)

    kept = outputs(model, decodes=True)
    assert report(model)["fusions"]["int8_copy"] and NOT_KEPT not in str(report(model)["notes"])
    assert 0 < relative_error(kept[:1], eager) < 0.02
    view = weight.detach().numpy()
    assert torch.equal(outputs(model, decodes=True), kept) and not has_copy(weight)
    assert NOT_KEPT in [note["reason"] for note in report(model)["notes"]]
    del view
    assert torch.equal(outputs(model, decodes=True), kept) and has_copy(weight)
    disable_accel(model)
    gc.collect()
    assert not has_copy(weight) and not is_copy_on_write(weight)


@pytest.mark.parametrize("is_kept", [True, False])
@torch.no_grad()
def test_a_write_between_tokens_is_seen(is_kept):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=70, n_embd=96, n_layer=1, n_head=2, eos_token_id=None)).eval()
    weight = enable_accel(model, strict=True, precision="int8").transformer.h[0].mlp.c_proj.weight
    original, holder = weight.clone(), None if is_kept else model.state_dict()

    def edit(ids, scores):
        if ids.shape[1] == 7:
            weight.mul_(-9)
        return torch.tensor([False])

    def logits(*criteria):
        weight.copy_(original)
        settings = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
        return torch.cat(model.generate(torch.arange(5)[None], stopping_criteria=list(criteria), **settings).logits)

    assert torch.equal(logits(StoppingCriteriaList([edit])), edited := logits(edit))
    assert not torch.equal(edited, logits()) and has_copy(weight) == (holder is None)
