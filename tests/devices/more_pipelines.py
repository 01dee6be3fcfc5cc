"""Pipelines beyond `accelshim.testing.pipelines`, each with the keywords of a call."""

import inspect

import diffusers
import torch

from accelshim.testing.pipelines import autoencoders, text, tiny_inputs, tiny_pipeline

_PAINTING = {name: tiny_inputs("sdxl-inpaint")[name] for name in ("image", "mask_image")} | {"strength": 0.7}
_PROMPT = {"prompt": "a lighthouse", "height": 16, "width": 16, "max_sequence_length": 16, "output_type": "np"}
_VIDEO = _PROMPT | {"height": 32, "width": 32, "num_frames": 5, "output_type": "latent"}


def like(name, cls, parts=None, **changes):
    """Another pipeline class on the components of a tiny pipeline."""
    parts, inputs = tiny_pipeline(name).components | (parts or {}), tiny_inputs(name) | changes
    pipe = cls(**{key: parts[key] for key in inspect.signature(cls).parameters if key in parts})
    return pipe, {key: inputs[key] for key in inspect.signature(pipe.__call__).parameters if key in inputs}


def _controlnet():
    controlnet = diffusers.ControlNetModel.from_unet(
        tiny_pipeline("sdxl").unet, conditioning_embedding_out_channels=(4, 8)
    )
    for weight in controlnet.parameters():
        if not weight.any():
            weight.data.normal_(std=0.1)
    cls = diffusers.StableDiffusionXLControlNetPipeline
    return like("sdxl", cls, {"controlnet": controlnet}, image=_PAINTING["image"], guess_mode=True)


def _dit():
    transformer = diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, num_layers=2, sample_size=8, out_channels=8
    )
    pipe = diffusers.DiTPipeline(transformer, autoencoders.kl(), diffusers.DDIMScheduler())
    return pipe, {"class_labels": [1], "output_type": "np"}


def _z_image():
    sizes = {"dim": 32, "cap_feat_dim": 32, "axes_dims": [8, 4, 4], "axes_lens": [256, 32, 32]}
    transformer = diffusers.ZImageTransformer2DModel(
        in_channels=4, n_layers=1, n_refiner_layers=1, n_heads=2, n_kv_heads=2, **sizes
    )
    for token in (transformer.x_pad_token, transformer.cap_pad_token):
        token.data.normal_()
    scheduler, vae = diffusers.FlowMatchEulerDiscreteScheduler(), autoencoders.kl(shift_factor=0.1)
    return diffusers.ZImagePipeline(scheduler, vae, text.qwen3(), text.tokenizer(), transformer), _PROMPT


def _cogvideox():
    widths = {"num_attention_heads": 2, "attention_head_dim": 16, "time_embed_dim": 8, "text_embed_dim": 32}
    sizes = {"in_channels": 4, "out_channels": 4, "sample_width": 4, "sample_height": 4, "max_text_seq_length": 16}
    transformer = diffusers.CogVideoXTransformer3DModel(
        num_layers=1, use_rotary_positional_embeddings=True, **widths, **sizes
    )
    scheduler = diffusers.CogVideoXDPMScheduler()
    pipe = diffusers.CogVideoXPipeline(text.tokenizer(), text.t5(), None, transformer, scheduler)
    return pipe, _VIDEO | {"use_dynamic_cfg": True}


def _sana_sprint():
    config = tiny_pipeline("sana").transformer.config
    transformer = diffusers.SanaTransformer2DModel.from_config(config, guidance_embeds=True)
    parts = {"transformer": transformer, "scheduler": diffusers.SCMScheduler()}
    return like("sana", diffusers.SanaSprintPipeline, parts, intermediate_timesteps=None)


def _repaint():
    painting = {"image": torch.ones(1, 3, 16, 16), "mask_image": torch.eye(16).expand(1, 1, 16, 16)}
    parts = {"scheduler": diffusers.RePaintScheduler()}
    return like("ddpm", diffusers.RePaintPipeline, parts, **painting, jump_length=1, jump_n_sample=2, eta=0.5)


def _unconditional(cls, scheduler, **config):
    return lambda: like("ddpm", getattr(diffusers, cls), {"scheduler": getattr(diffusers, scheduler)(**config)})


BUILDERS = {
    "flux-inpaint": lambda: like("flux", diffusers.FluxInpaintPipeline, **_PAINTING),
    "qwen-image-img2img": lambda: like("qwen-image", diffusers.QwenImageImg2ImgPipeline, **_PAINTING),
    "controlnet": _controlnet,
    "dit": _dit,
    "z-image": _z_image,
    "cogvideox": _cogvideox,
    "sana-sprint": _sana_sprint,
    "repaint": _repaint,
    "score-sde": _unconditional("ScoreSdeVePipeline", "ScoreSdeVeScheduler", sigma_max=0.5),
    "karras": _unconditional("KarrasVePipeline", "KarrasVeScheduler", sigma_max=1.0),
}
# The schedulers that only a pipeline of their own can drive, and that one of these has.
SCHEDULERS = {"CogVideoXDPM", "SCM", "RePaint", "ScoreSdeVe", "KarrasVe"}


def build(name):
    torch.manual_seed(1)
    pipe, inputs = BUILDERS[name]()
    pipe.set_progress_bar_config(disable=True)
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    return pipe, inputs
