"""A pipeline's text and image encoders."""

import pytest
import torch
import transformers

from accelshim import AccelWarning, StrictError, enable_accel
from accelshim.testing.pipelines import tiny_pipeline
from tests.core.twins import Twins, error, picture, report

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


def test_they_compile_and_follow_a_change():
    pair = Twins.of_pipeline("flux2-klein", target="torch")
    assert report(pair.ours)["shares"]["text_encoder"]["torch_target"] > 0.5
    pair.after(lambda pipe: pipe.text_encoder.model.layers[0].mlp.down_proj.weight.mul_(-30))
    pair.after(lambda pipe: pipe.text_encoder.model.layers[1].mlp.register_forward_hook(lambda _, x, y: y + 3))


@torch.no_grad()
@pytest.mark.parametrize("name", ["CLIPVisionModel", "SiglipVisionModel"])
def test_an_image_encoder_gives_its_hidden_states(name):
    pipe, cls, pixels = tiny_pipeline("flux"), getattr(transformers, name), torch.randn(1, 3, 8, 8)
    pipe.register_modules(image_encoder=cls(cls.config_class(**SMALL, image_size=8, patch_size=4)).eval())
    expected = pipe.image_encoder(pixels, output_hidden_states=True).hidden_states
    got = enable_accel(pipe, strict=True).image_encoder(pixels, output_hidden_states=True).hidden_states
    assert error(torch.stack(got), torch.stack(expected)) < 1e-4
    assert report(pipe)["compiled_calls"] and not report(pipe)["eager_calls"]


def test_what_fails_to_compile_in_one_is_a_fallback():
    pipe, seen = tiny_pipeline("pixart-sigma"), []
    pipe.text_encoder.encoder.block[0].layer[1].DenseReluDense.register_forward_hook(lambda _, x, y: seen.append(y))
    expected = picture(pipe, "pixart-sigma")
    calls = len(seen)
    with pytest.warns(AccelWarning, match=r"text_encoder.*Python state"):
        assert error(picture(enable_accel(pipe, target="torch"), "pixart-sigma"), expected) < 1e-4
    assert len(seen) == 2 * calls and "text_encoder" in report(pipe)["fallbacks"][0]["where"]
    with pytest.raises(StrictError, match=r"text_encoder.*Python state"):
        picture(enable_accel(pipe, target="torch", strict=True), "pixart-sigma")


@torch.no_grad()
@pytest.mark.parametrize("half", ["encoder", "decoder"])
def test_so_is_what_fails_in_a_video_autoencoder(half):
    vae, seen = tiny_pipeline("wan").vae, []
    getattr(vae, half).mid_block.resnets[0].norm1.register_forward_hook(lambda _, x, y: seen.append(y))
    given = torch.ones(1, 3, 1, 8, 8) if half == "encoder" else torch.ones(1, vae.config.z_dim, 1, 2, 2)
    with pytest.raises(StrictError, match=f"{half}.mid_block.*Python state"):
        getattr(enable_accel(vae, target="torch", strict=True), half[:-1])(given)


@torch.no_grad()
def test_a_resnet_block_is_one_region():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[2, 2])
    model, pixels = transformers.ResNetModel(config).eval(), torch.randn(1, 3, 40, 40)
    expected = model(pixels)[0]
    assert error(enable_accel(model, strict=True)(pixels)[0], expected) < 1e-4
    assert report(model)["compiled_calls"] == 1 + 4
    model.encoder.stages[0].layers[0].activation.register_forward_hook(lambda _, x, y, seen=[]: seen.append(y))
    with pytest.raises(StrictError, match=r"stages\.0\.layers\.0"):
        model(pixels)
