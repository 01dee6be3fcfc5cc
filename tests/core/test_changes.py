"""After any change, the next call gives what an untouched twin gives, and runs compiled."""

import functools
import os
import sys
import types

import diffusers
import pytest
import torch
from diffusers.models import activations, attention
from diffusers.models.attention_processor import AttnProcessor, AttnProcessor2_0
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict
from torch import nn

from accelshim.testing.pipelines import tiny_pipeline
from tests.core.twins import Twins, error, picture, pixart, pixart_inputs, report, step
from tests.other_target import OTHER_TARGET

ON_DELEGATE = OTHER_TARGET.get("target") == "inductor"  # where each value of a float is a trace


def block(model):
    return model.transformer_blocks[1]


def lora(seed, rank=2, layers=("add_q_proj", "add_v_proj"), name="a", **how):
    """Loads one whose matrices are random: fresh ones are zero, and would prove nothing."""
    model = tiny_pipeline("flux").transformer
    torch.manual_seed(seed)
    model.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=list(layers), init_lora_weights=False))
    weights = {f"transformer.{key}": 3 * value for key, value in get_peft_model_state_dict(model).items()}
    return lambda pipe: pipe.load_lora_weights(dict(weights), adapter_name=name, **how)


def flux_twins(**options):
    return Twins(lambda: tiny_pipeline("flux"), lambda pipe: picture(pipe, "flux", output_type="latent"), **options)


def test_returning_to_a_lora_state_builds_nothing():
    twins = flux_twins()
    twins.after(lora(1))
    assert twins.after(lambda pipe: pipe.unload_lora_weights()) == 0
    assert twins.after(lora(1)) == 0
    twins.after(lambda model: model.disable_lora())
    assert twins.after(lambda model: model.enable_lora()) == 0
    assert twins.after(lambda model: model.disable_lora()) == 0


def test_swapping_and_sweeping_loras_builds_nothing():
    twins = flux_twins(before=lora(1))
    assert twins.after(lora(2, hotswap=True)) == 0
    twins.after(lora(3, rank=3, layers=["add_v_proj", "to_add_out"], name="b"))
    sweep = [twins.after(lambda m, w=w: m.set_adapters(["a", "b"], [w, 1 - w])) for w in (0.2, 0.7, 0.4, 1, 0, -0.5)]
    assert sweep[2:] == [0, 0, 0, 0] or ON_DELEGATE
    twins.both(lambda model: model.fuse_lora())
    twins.check()
    twins.both(lambda model: model.unfuse_lora())
    twins.after(lambda model: model.delete_adapters("b"))


WEIGHT_CHANGES = {
    "load": lambda model: model.load_state_dict(pixart(1).state_dict()),
    "assign": lambda model: model.load_state_dict(pixart(2).state_dict(), assign=True),
    "replace": lambda model: setattr(block(model).attn1.to_v, "weight", nn.Parameter(torch.randn(16, 16))),
    "in place": lambda model: block(model).ff.net[2].weight.mul_(2),
    "through data": lambda model: block(model).ff.net[2].weight.data.mul_(2),
    "new data": lambda model: setattr(block(model).scale_shift_table, "data", torch.randn(6, 16)),
    "through numpy": lambda model: block(model).attn2.to_v.weight.detach().numpy().fill(0.1),
    "unaligned": lambda model: setattr(model.proj_out.weight, "data", torch.randn(1 + 32 * 16)[1:].view(32, 16)),
    "a buffer": lambda model: model.pos_embed.pos_embed.add_(torch.randn(16)),
    "tie": lambda model: setattr(block(model).attn1.to_v, "weight", block(model).attn1.to_k.weight),
}


def test_new_weights_are_used_and_build_nothing():
    twins = Twins.of_model()
    work = {name: twins.after(change) for name, change in WEIGHT_CHANGES.items()}
    assert work == dict.fromkeys(WEIGHT_CHANGES, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrower_dtype_is_no_further_from_float32_than_eager(dtype):
    twins = Twins.of_model()
    twins.both(lambda model: model.to(dtype))
    ours, eager = step(twins.ours), step(twins.twin)
    twins.both(lambda model: model.to(torch.float32))
    assert twins.check() == 0
    exact = step(
        twins.twin, **{k: v.float() if v.is_floating_point() else v for k, v in pixart_inputs(dtype=dtype).items()}
    )
    assert ours.dtype == dtype
    assert error(ours, exact) <= error(eager, exact)


class Scaled(AttnProcessor2_0):
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs) * self.scale


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Negation(nn.Module):
    def forward(self, weight):
        return -weight


def doubled(module, args, output):
    return 2 * output


def wrap_forward(module):
    inner = module.forward
    module.forward = functools.wraps(inner)(lambda *args, **kwargs: 2 * inner(*args, **kwargs))


def change_processor(model):
    block(model).attn1.scale = 30.0  # only this processor reads it
    block(model).attn1.set_processor(AttnProcessor())


CHANGES = {
    "a number": lambda model: setattr(block(model).norm1, "eps", 0.5),
    "an int": lambda model: setattr(block(model).attn1, "heads", 1),
    "a flag": lambda model: setattr(block(model).attn2, "residual_connection", True),
    "a removed bias": lambda model: setattr(block(model).ff.net[2], "bias", None),
    "a transposed weight": lambda model: setattr(block(model).attn1.to_v.weight, "data", torch.randn(16, 16).T),
    "a processor's class": change_processor,
    "a layer": lambda model: block(model).ff.net.__setitem__(1, nn.Tanh()),
    "one more layer": lambda model: block(model).ff.net.append(nn.Softsign()),
    "a layer's class": lambda model: setattr(block(model).attn1.to_v, "__class__", Doubling),
    "a block": lambda model: model.transformer_blocks.__setitem__(1, block(pixart(3))),
    "one block less": lambda model: model.transformer_blocks.pop(0),
    "a hook inside": lambda model: block(model).attn1.to_v.register_forward_hook(doubled),
    "a hook on a block": lambda model: block(model).register_forward_hook(lambda m, args, out: out + out.roll(1, 1)),
    "a pre-hook inside": lambda model: block(model).ff.register_forward_pre_hook(lambda m, args: -args[0]),
    "a wrapped forward inside": lambda model: wrap_forward(block(model).ff),
    "a method on the instance": lambda model: setattr(
        block(model).ff.net[0], "gelu", types.MethodType(lambda self, x: x.relu(), block(model).ff.net[0])
    ),
    "a parametrization": lambda model: nn.utils.parametrize.register_parametrization(
        block(model).attn1.to_v, "weight", Negation()
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_takes_effect(name):
    Twins.of_model(target="torch").after(CHANGES[name])


def test_a_removed_hook_and_what_a_hook_reads():
    twins, factors, handles = Twins.of_model(target="torch"), {"now": 2.0}, []
    hook = lambda module, args, output: output * factors["now"]  # noqa: E731
    twins.after(lambda model: handles.append(block(model).ff.register_forward_hook(hook)))
    twins.after(lambda model: factors.update(now=-3.0))
    assert twins.after(lambda model: handles.pop().remove()) == 0


def test_registering_a_hook_again_builds_nothing():
    twins, work = Twins.of_model(target="torch"), []
    for _ in range(3):
        handles = [block(model).ff.register_forward_hook(doubled) for model in (twins.ours, twins.twin)]
        work.append(twins.check())
        for handle in handles:
            handle.remove()
    assert work[1:] == [0, 0]


class Base:
    factor = 1.0


class Derived(Base):
    pass


_global_factor, TABLE, SETTINGS = 1.0, {}, Derived()


def or_one(look_up):
    try:
        return look_up()
    except (KeyError, AttributeError):
        return 1.0


HERE = sys.modules[__name__]
LOOKUPS = {
    "a global": (lambda: _global_factor, lambda patch: patch.setattr(HERE, "_global_factor", -2.0)),
    "a variable": (lambda: float(os.getenv("TEST_FACTOR", "1")), lambda patch: patch.setenv("TEST_FACTOR", "-2")),
    "the environment": (
        lambda: float(os.environ.get("TEST_FACTOR", 1)),
        lambda patch: patch.setenv("TEST_FACTOR", "3"),
    ),
    "a key": (lambda: or_one(lambda: TABLE["late"]), lambda patch: patch.setitem(TABLE, "late", -2.0)),
    "an attribute": (lambda: or_one(lambda: SETTINGS.late), lambda patch: patch.setattr(SETTINGS, "late", -2.0, False)),
    "a module's name": (lambda: getattr(types, "late", 1.0), lambda patch: patch.setattr(types, "late", -2.0, False)),
    "a nearer class": (lambda: SETTINGS.factor, lambda patch: patch.setattr(Derived, "factor", -2.0)),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_name_that_is_defined_later_takes_effect(monkeypatch, name):
    factor, define = LOOKUPS[name]
    hook = lambda model: model.adaln_single.linear.register_forward_hook(lambda m, args, out: out * factor())  # noqa: E731
    Twins.of_model(before=hook, target="torch").after(lambda model: define(monkeypatch))


def test_a_processor_that_stops_recording_is_compiled_again():
    class Recording(AttnProcessor2_0):
        def __call__(self, attn, hidden_states, **kwargs):
            if self.on:
                self.seen.append(hidden_states)
            return super().__call__(attn, hidden_states, **kwargs)

    processor = Recording()
    processor.on, processor.seen = True, []
    with pytest.warns(UserWarning, match="changes Python state"):
        record = lambda model: block(model).attn1.set_processor(processor)  # noqa: E731
        twins = Twins.of_model(before=record, compiled=False, target="torch", strict=False)
    processor.on = False
    twins.check()


def test_a_hook_that_records_sees_every_call():
    twins, seen = Twins.of_model(target="torch", strict=False), []
    block(twins.ours).attn1.register_forward_hook(lambda module, args, output: seen.append(output))
    with pytest.warns(UserWarning, match="changes Python state"):
        for _ in range(3):
            twins.check(compiled=False)
    assert len(seen) == 3
    assert "its parts compile instead" in report(twins.ours)["fallbacks"][0]["reason"]


def test_a_swept_number_stops_causing_builds_after_its_second_value():
    twins = Twins.of_model(before=lambda model: block(model).attn1.set_processor(Scaled(1.0)))
    values = (0.5, 2.0, 0.0, -1.25, 1.0)
    work = [twins.after(lambda model, v=v: setattr(block(model).attn1.processor, "scale", v)) for v in values]
    assert work[1:] == [0] * 4 or ON_DELEGATE


@pytest.mark.parametrize(
    ("owner", "name", "patched"),
    [
        (activations.GELU, "gelu", lambda self, x: x.relu()),
        (attention.FeedForward, "forward", lambda self, x: x.sin()),
        (nn.LayerNorm, "forward", lambda self, x: x),
        (nn.functional, "gelu", lambda x, approximate: x.relu()),
        (nn.functional, "layer_norm", lambda x, *rest: x.tanh()),
        (nn.functional, "scaled_dot_product_attention", lambda q, k, v, **rest: q),
        (torch, "layer_norm", lambda x, *rest: x.tanh()),
        (torch.Tensor, "chunk", lambda self, n, dim: self.split(1, dim)[::-1]),
    ],
)
def test_patched_code_takes_effect(monkeypatch, owner, name, patched):
    twins = Twins.of_model(target="torch")
    twins.after(lambda model: monkeypatch.setattr(owner, name, patched))
    assert twins.after(lambda model: monkeypatch.undo()) == 0


def test_autocast_and_a_mask_that_comes_and_goes():
    twins, mask = Twins.of_model(), torch.tensor([[1, 1, 0, 0, 0], [1, 1, 1, 1, 0]])
    assert error(*(step(model, encoder_attention_mask=mask) for model in (twins.ours, twins.twin))) < 1e-4
    with torch.autocast("cpu", torch.bfloat16):
        ours, eager = step(twins.ours), step(twins.twin)
    assert ours.dtype == eager.dtype == torch.bfloat16
    assert twins.check() == 0
    with torch.inference_mode():
        assert twins.check() == 0
    if ON_DELEGATE and error(ours, twins.last) > error(eager, twins.last):
        pytest.xfail("Inductor rounds in other places than eager, and may end up a little further from float32")
    assert error(ours, twins.last) <= error(eager, twins.last)


def test_training_mode_drops_out_as_the_twin_does():
    def run(model):
        torch.manual_seed(3)
        return step(model)

    Twins(lambda: pixart(dropout=0.5), run, target="torch", strict=False).after(nn.Module.train, compiled=False)


def test_a_kept_output_is_not_overwritten():
    twins = Twins.of_model()
    inner = []
    block(twins.ours).register_forward_hook(lambda module, args, output: inner.append((output, output.clone())))
    first = step(twins.ours)
    step(twins.ours, timestep=torch.tensor([500, 900]))
    assert error(first, twins.last) < 1e-4
    assert torch.equal(*inner[0]) and not torch.equal(inner[0][0], inner[1][0])


def test_a_replaced_scheduler_and_a_replaced_denoiser():
    twins = Twins.of_pipeline("ddpm", target="torch")
    assert twins.after(lambda pipe: setattr(pipe, "scheduler", diffusers.DDPMScheduler(beta_end=0.005))) == 0
    twins.both(lambda pipe: setattr(pipe, "unet", type(pipe.unet).from_config(pipe.unet.config).eval()))
    twins.check(compiled=False)
    assert report(twins.ours)["compiled_calls"] > 0


def test_a_new_resolution_needs_no_trace_and_no_build():
    def make():
        torch.manual_seed(0)
        blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "mid_block_type": None}
        return diffusers.UNet2DModel(block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks).eval()

    def at(*size):
        return torch.no_grad()(lambda model: model(torch.arange(3 * size[0] * size[1]).sin().view(1, 3, *size), 5)[0])

    twins = Twins(make, at(8, 8))  # a side that equals the channel count
    for size in ((8, 12), (12, 8), (16, 16), (8, 8), (8, 12)):
        twins.run = at(*size)
        assert twins.check() == 0
