"""transformers' models through plain `torch.compile`."""

import pytest
import torch
import transformers

from tests.targets.support import agree, compiled

TARGETS = ["native", "stablehlo", "torch"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}


def model(kind, **config):
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **config)).eval()


def text(batch, length=7):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, -2:] = 0
    return {"input_ids": torch.randint(3, 50, (batch, length)), "attention_mask": mask}


@pytest.mark.parametrize("target", TARGETS)
def test_a_vision_encoder_at_two_batch_sizes(target):
    encoder = model("clip_vision_model", image_size=12, patch_size=4)
    fast = compiled(encoder, target)
    for batch in (2, 5):
        pixels = torch.randn(batch, 3, 12, 12)
        agree(fast(pixels), encoder(pixels))


@pytest.mark.parametrize("target", TARGETS)
def test_a_text_encoder_at_two_sizes_and_then_any(target):
    encoder = model("bert", vocab_size=50)
    fast = compiled(encoder, target)
    for inputs in (text(2), text(3, 9)):
        agree(fast(**inputs), encoder(**inputs))
    with torch.compiler.set_stance("fail_on_recompile"):
        inputs = text(5, 4)
        agree(fast(**inputs), encoder(**inputs))


@pytest.mark.parametrize("target", ["native", "stablehlo"])
def test_a_mixture_of_experts(target, tmp_path):
    decoder = model("mixtral", vocab_size=50, num_key_value_heads=1, num_local_experts=4, initializer_range=0.3)
    inputs = {**text(2), "use_cache": False}
    agree(compiled(decoder, target, dump_dir=tmp_path)(**inputs), decoder(**inputs))
    assert "grouped_matmul(" in next(tmp_path.rglob("*program.txt")).read_text()
