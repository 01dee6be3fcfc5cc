"""Random sequences of changes to a pipeline and its twin, with calls between them."""

import contextlib

import diffusers
import torch
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0
from diffusers.utils import recurse_remove_peft_layers, set_weights_and_activate_adapters
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, inject_adapter_in_model

from accelshim import disable_accel, enable_accel
from tests.core.twins import Twins, picture

NAME = "pixart-sigma"


def block(pipe, number):
    return pipe.transformer.transformer_blocks[number % 2]


def scale_weight(pipe, number):
    block(pipe, number).attn2.to_v.weight.data.mul_(1.5 - number)


def assign_weights(pipe, number):
    weights = {name: value + 0.05 * torch.randn_like(value) for name, value in pipe.transformer.state_dict().items()}
    pipe.transformer.load_state_dict(weights, assign=True)


def set_number(pipe, number):
    block(pipe, number).attn1.rescale_output_factor = 0.3 * (number + 1)


def set_flag(pipe, number):
    block(pipe, number).attn2.residual_connection ^= True


def set_processor(pipe, number):
    pipe.transformer.set_attn_processor(AttnProcessor() if number % 2 else AttnProcessor2_0())


def toggle_hook(pipe, number):
    if handle := vars(pipe).pop("handle", None):
        handle.remove()
    else:
        pipe.handle = block(pipe, number).ff.register_forward_hook(lambda module, args, output: -output)


def toggle_lora(pipe, number):
    if vars(pipe.transformer).pop("peft_config", None):
        recurse_remove_peft_layers(pipe.transformer)
    else:
        inject_adapter_in_model(LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False), pipe.transformer)


def weigh_lora(pipe, number):
    set_weights_and_activate_adapters(pipe.transformer, ["default"], [0.4 * number])


def set_scheduler(pipe, number):
    kind = diffusers.EulerAncestralDiscreteScheduler if number % 2 else diffusers.DDIMScheduler
    pipe.scheduler = kind.from_config(pipe.scheduler.config)


def change_decoder(pipe, number):
    pipe.vae.decoder.conv_out.bias.add_(0.1 * number)


CHANGES = [
    *(scale_weight, assign_weights, set_number, set_flag, set_processor),
    *(toggle_hook, toggle_lora, weigh_lora, set_scheduler, change_decoder),
]
STEPS = st.tuples(
    st.lists(st.tuples(st.sampled_from(CHANGES), st.integers(0, 3)), min_size=1, max_size=3),
    st.sampled_from(["call", "call", "wider", "inference mode", "enable again"]),
)


@settings(max_examples=5)
@given(st.lists(STEPS, min_size=3, max_size=5))
def test_they_always_agree(steps):
    twins = Twins.of_pipeline(NAME)
    for changes, how in steps:
        for change, number in changes:
            twins.both(lambda pipe, change=change, number=number: change(pipe, number))
        if how == "enable again":
            enable_accel(disable_accel(twins.ours), strict=True)
        twins.run = lambda pipe, how=how: picture(pipe, NAME, width=24 if how == "wider" else 16)
        with torch.inference_mode() if how == "inference mode" else contextlib.nullcontext():
            twins.check()
