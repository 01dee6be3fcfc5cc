"""diffusers' own features, switched on before and after us."""

import accelerate
import diffusers
import pytest
import torch
from diffusers.hooks import FirstBlockCacheConfig, PyramidAttentionBroadcastConfig, apply_group_offloading
from diffusers.models.attention_processor import IPAdapterAttnProcessor2_0

from accelshim import AccelWarning, StrictError, enable_accel
from accelshim.testing.pipelines import tiny_pipeline
from tests.core.twins import Twins, picture, report
from tests.releases import older_than

both_orders = pytest.mark.parametrize("order", ["before", "after"])


def switched_on(name, feature, order, run=None, **options):
    run = run or (lambda pipe: picture(pipe, name, output_type="latent"))
    before = feature if order == "before" else lambda pipe: None
    twins = Twins(lambda: tiny_pipeline(name), run, before, False, **{"target": "torch", **options})
    if order == "after":
        twins.both(feature)
    return twins


def check_thrice(twins):
    """The blocks run compiled, and the work of compiling comes to an end."""
    work = [twins.check(compiled=False) for _ in range(2)]
    before = report(twins.ours)["compiled_calls"]
    assert twins.check(compiled=False) == 0, work
    found = report(twins.ours)
    assert found["compiled_calls"] > before and found["fallbacks"] == []
    return found


def offload_groups(kind):
    place = torch.device("cpu")
    blocks = {"num_blocks_per_group": 1} if kind == "block_level" else {}
    return lambda pipe: apply_group_offloading(pipe.transformer, place, place, offload_type=kind, **blocks)


OFFLOADS = {
    "model": lambda pipe: pipe.enable_model_cpu_offload(device="cpu"),
    "sequential": lambda pipe: accelerate.cpu_offload(pipe.transformer, "cpu"),
    "blocks": offload_groups("block_level"),
    "leaves": offload_groups("leaf_level"),
    "layerwise casting": lambda pipe: pipe.transformer.enable_layerwise_casting(torch.bfloat16, torch.float32),
}


@both_orders
@pytest.mark.parametrize("kind", ["model", "blocks", "layerwise casting"])
def test_offloading_whole_models_or_blocks_and_layerwise_casting(kind, order):
    assert check_thrice(switched_on("pixart-sigma", OFFLOADS[kind], order))["compiled_share"] > 0.9


@both_orders
@pytest.mark.parametrize("kind", ["sequential", "leaves"])
def test_what_wraps_each_layer_runs_eager_and_says_so(kind, order):
    with pytest.warns(AccelWarning, match="did not compile"):
        twins = switched_on("pixart-sigma", OFFLOADS[kind], order, strict=False)
        for _ in range(3):
            twins.check(compiled=False)
    assert report(twins.ours)["fallbacks"] and report(twins.ours)["compiled_share"] < 0.5


STEP_CACHES = {
    "first block": lambda pipe: FirstBlockCacheConfig(threshold=10.0),
    "attention broadcast": lambda pipe: PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2,
        spatial_attention_timestep_skip_range=(-1, 1001),
        current_timestep_callback=lambda: pipe.current_timestep,
    ),
    "taylorseer": lambda pipe: diffusers.TaylorSeerCacheConfig(cache_interval=2, disable_cache_before_step=2),
}


@both_orders
@pytest.mark.parametrize("kind", STEP_CACHES)
def test_step_caches(kind, order):
    if (kind, order) == ("first block", "after") and older_than("diffusers", "0.43"):
        pytest.skip("stock raises if this cache is enabled after the pipeline's first call")
    run = lambda pipe: picture(pipe, "flux", num_inference_steps=4, output_type="latent")  # noqa: E731
    twins = switched_on("flux", lambda pipe: pipe.transformer.enable_cache(STEP_CACHES[kind](pipe)), order, run)
    found = check_thrice(twins)
    assert found["compiled_share"] > 0.99
    if kind == "first block":  # it wraps whole blocks, where the others wrap their attention
        assert found["eager_calls"] == 0
    twins.after(lambda pipe: pipe.transformer.disable_cache())


@both_orders
@pytest.mark.parametrize(
    "feature",
    [
        lambda pipe: pipe.transformer.fuse_qkv_projections(),
        lambda pipe: pipe.enable_attention_slicing(1),
        lambda pipe: pipe.transformer.enable_gradient_checkpointing(),
    ],
    ids=["fused projections", "attention slicing", "checkpointing"],
)
def test_denoiser_switches(feature, order):
    check_thrice(switched_on("pixart-sigma", feature, order))


@both_orders
def test_vae_tiling_and_slicing(order):
    def feature(pipe):
        pipe.vae.enable_tiling()
        pipe.vae.enable_slicing()
        pipe.vae.tile_latent_min_size, pipe.vae.tile_sample_min_size = 4, 8

    run = lambda pipe: picture(pipe, "pixart-sigma", num_images_per_prompt=2)  # noqa: E731
    twins = switched_on("pixart-sigma", feature, order, run)
    assert check_thrice(twins)["eager_calls"] == 0
    twins.after(lambda pipe: pipe.vae.disable_tiling())


def test_freeu_a_controlnet_and_an_image_prompt_adapter():
    def with_controlnet():
        pipe = tiny_pipeline("sdxl")
        torch.manual_seed(0)
        controlnet = diffusers.ControlNetModel.from_unet(pipe.unet, conditioning_embedding_out_channels=(8, 8)).eval()
        for weight in controlnet.parameters():
            weight.data.add_(0.05 * torch.randn_like(weight))
        return diffusers.StableDiffusionXLControlNetPipeline.from_pipe(pipe, controlnet=controlnet)

    given = {"image": torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))}
    twins = Twins(with_controlnet, lambda pipe: picture(pipe, "sdxl", **given), target="torch")
    assert twins.after(lambda pipe: given.update(controlnet_conditioning_scale=0.3)) == 0
    twins.after(lambda pipe: pipe.enable_freeu(0.5, 0.2, 1.5, 1.4))

    def add_adapter(pipe):
        width = pipe.unet.config.cross_attention_dim
        pipe.unet.set_attn_processor(
            {
                name: IPAdapterAttnProcessor2_0(32, width) if "attn2" in name else processor
                for name, processor in pipe.unet.attn_processors.items()
            }
        )
        projection = diffusers.models.embeddings.ImageProjection(8, width, 4)
        pipe.unet.encoder_hid_proj = diffusers.models.embeddings.MultiIPAdapterImageProjection([projection])
        pipe.unet.register_to_config(encoder_hid_dim_type="ip_image_proj")
        given["ip_adapter_image_embeds"] = [torch.randn(2, 1, 8)]

    twins.after(add_adapter)
    work = [twins.after(lambda pipe, scale=scale: pipe.set_ip_adapter_scale(scale)) for scale in (0.5, 2.0, -0.7)]
    assert work[1:] == [0, 0]


@both_orders
def test_torchao(order):
    quantization = pytest.importorskip("torchao.quantization")
    feature = lambda pipe: quantization.quantize_(pipe.transformer, quantization.Int8WeightOnlyConfig())  # noqa: E731
    assert check_thrice(switched_on("flux2-klein", feature, order))["compiled_share"] > 0.9


def test_a_step_cache_hides_no_fallback():
    pipe, seen = enable_accel(tiny_pipeline("flux"), strict=True, target="torch"), []
    pipe.transformer.enable_cache(FirstBlockCacheConfig(threshold=10.0))
    pipe.transformer.transformer_blocks[0].ff.register_forward_hook(lambda _, x, y: seen.append(y))
    with pytest.raises(StrictError, match="Python state"):
        picture(pipe, "flux", output_type="latent")
