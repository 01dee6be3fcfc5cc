import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor2_0

from accelshim import disable_accel, enable_accel
from accelshim.base.errors import OptionError
from accelshim.testing.pipelines import tiny_pipeline
from tests.core.twins import Twins, error, picture, pixart, pixart_inputs, report, step


def notes(obj):
    return " ".join(note["reason"] for note in report(obj)["notes"])


def work(obj):
    return report(obj)["traces"], report(obj)["builds"] + report(obj)["cache_hits"]


def test_a_batch_is_padded_up_and_split_above_the_largest():
    ours, twin = enable_accel(pixart(), strict=True, batch_buckets=[2, 4]), pixart()
    for batch in (2, 4):
        step(ours, **pixart_inputs(batch))
    done = work(ours)
    for batch in (1, 3, 5, 7, 9):
        assert error(step(ours, **pixart_inputs(batch)), step(twin, **pixart_inputs(batch))) < 1e-4
    assert work(ours) == done


def test_powers_of_two_and_positional_arguments():
    ours, twin = enable_accel(pixart(), strict=True, batch_buckets="pow2", sequence_buckets="pow2"), pixart()
    step(ours, **pixart_inputs(batch=4, tokens=8))
    done = work(ours)
    inputs = list(pixart_inputs(batch=3, tokens=5).values())
    with torch.no_grad():
        assert error(ours(*inputs, return_dict=False)[0], twin(*inputs).sample) < 1e-4
    assert work(ours) == done


def test_padding_stays_hidden_where_every_real_token_is_masked():
    mask = torch.tensor([[1, 1, 1, 0, 0], [0, 0, 0, 0, 0]])
    ours, twin = enable_accel(pixart(), strict=True, target="torch", sequence_buckets=[8]), pixart()
    assert error(step(ours, encoder_attention_mask=mask), step(twin, encoder_attention_mask=mask)) < 1e-4


def embeddings(name, lengths):
    """A batch of prompts, masked to those lengths."""
    width = {"flux2-klein": 3}.get(name, 1) * tiny_pipeline("pixart-sigma").text_encoder.config.d_model
    embeds = torch.randn(len(lengths), max(lengths), width, generator=torch.Generator().manual_seed(2))
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    given = {"prompt": None, "prompt_embeds": embeds}
    if name == "qwen-image":
        return {**given, "prompt_embeds_mask": mask, "negative_prompt": None, "true_cfg_scale": 1.0}
    if name == "flux2-klein":
        return {**given, "guidance_scale": 1.0}
    return {**given, "prompt_attention_mask": mask, "negative_prompt": None, "guidance_scale": 1.0}


@pytest.mark.parametrize("name", ["qwen-image", "flux2-klein", "pixart-sigma", "sana"])
def test_padding_never_changes_the_picture(name):
    ours = enable_accel(tiny_pipeline(name), strict=True, sequence_buckets=[20], batch_buckets=[2])
    twin, done = tiny_pipeline(name), []
    for lengths in ([5], [9], [17], [5, 17, 9]):
        given = embeddings(name, lengths)
        assert error(picture(ours, name, **given), picture(twin, name, **given)) < 1e-4
        done.append(work(ours))
    assert "the batch keeps" not in notes(ours)
    if name == "flux2-klein":
        assert "Flux2Transformer2DModel has no mask that is known to hide padding" in notes(ours)
    else:
        assert done[0] == done[2]


def test_a_unet_s_batch_is_split_with_its_added_conditions():
    twins = Twins.of_pipeline("sdxl", target="torch", batch_buckets=[1])
    assert "the batch keeps" not in notes(twins.ours)
    assert report(twins.ours)["model_calls"] == 2 * 2 + 1 + 2  # with the decoder and the text encoders


class Mixing(AttnProcessor2_0):
    def __call__(self, attn, hidden_states, *args, **kwargs):
        return super().__call__(attn, hidden_states - hidden_states.mean(0), *args, **kwargs)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.set_attn_processor(Mixing()), "runs Mixing"),
        (lambda model: model.register_forward_hook(lambda m, a, out: type(out)(out[0] - out[0].mean())), "has a hook"),
    ],
)
def test_code_that_could_see_the_padding_gets_none(change, reason):
    twins = Twins.of_model(before=change, target="torch", batch_buckets=[3], sequence_buckets=[8])
    assert notes(twins.ours).count(reason) == 2


def test_a_processor_that_is_patched_on_its_class_gets_no_padding(monkeypatch):
    stock = AttnProcessor2_0.__call__
    monkeypatch.setattr(AttnProcessor2_0, "__call__", lambda *args, **kwargs: stock(*args, **kwargs).flip(0))
    assert "could see the padding" in notes(Twins.of_model(target="torch", batch_buckets=[3]).ours)


def test_a_prompt_above_the_largest_bucket_keeps_its_length():
    twins = Twins.of_model(target="torch", sequence_buckets=[4])
    assert "longer than the largest bucket" in notes(twins.ours)
    assert torch.equal(step(disable_accel(twins.ours)), twins.last)


@pytest.mark.parametrize("value", [4, "powers", [0], [2.0], [True], None])
def test_bad_buckets(value):
    with pytest.raises(OptionError, match="pow2"):
        enable_accel(pixart(), batch_buckets=value)
