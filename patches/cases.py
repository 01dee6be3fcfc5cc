"""One test for each patch, named after it. `check.py` runs this file as `cases.py WAY,WAY NAME...`.

A test fails with `Gap` when what its patch is for is missing; any other error is a fault of the test. `accelerate` is
`enable_accel`, or does nothing. Without it, accelshim supplies only the emulated device and the tiny pipelines.
"""

import json
import sys

import torch

from accelshim import Device, accel_report, enable_accel, register_device
from accelshim.testing import Refused, emulate
from accelshim.testing.pipelines import tiny_inputs, tiny_pipeline


class Gap(Exception):
    pass


def declare(module, function, *args, **kwargs):
    """What a device's own package would say to a library that has the patch."""
    if hasattr(module, function):
        getattr(module, function)(*args, **kwargs)


def chip():
    register_device(Device("mychip", int64=True, complex=True))
    return emulate("mychip")


def picture(pipe, name, **changes):
    torch.manual_seed(0)
    return pipe(**{**tiny_inputs(name), **changes})[0]


def counting_backend():
    """A `torch.compile` backend that counts the runs of its graphs. transformers would deep-copy an object."""

    def backend(graph, inputs, **options):
        def run(*args):
            backend.calls += 1
            return graph(*args)

        return run

    backend.calls = 0
    return backend


def pixart_repeated_blocks(accelerate):
    pipe, backend = tiny_pipeline("pixart-sigma"), counting_backend()
    expected = picture(pipe, "pixart-sigma")
    if not accelerate(pipe, target="torch", strict=True):
        try:
            pipe.transformer.compile_repeated_blocks(backend=backend, fullgraph=True)
        except ValueError as error:
            raise Gap(error) from error
    assert abs(picture(pipe, "pixart-sigma") - expected).max() < 1e-4
    assert backend.calls or accel_report(pipe).to_dict()["compiled_calls"]


def registrable_device_limits(accelerate):
    from diffusers.utils import torch_utils

    pipe = tiny_pipeline("flux")
    expected = picture(pipe, "flux")
    declare(torch_utils, "register_device_limits", "mychip", float64=False, rng=False)
    accelerate(pipe, compile=False)
    try:
        assert abs(picture(pipe.to(chip().device), "flux") - expected).max() < 1e-4
    except Refused as error:
        raise Gap(error) from error


def timestep_device_by_capability(accelerate):
    from diffusers import DDIMScheduler
    from diffusers.utils import torch_utils

    declare(torch_utils, "register_host_timesteps", "mychip")
    for name in ("pixart-alpha", "pixart-sigma", "sdxl"):
        pipe, syncs = tiny_pipeline(name), []
        pipe.scheduler = DDIMScheduler.from_config(pipe.scheduler.config)
        expected = picture(pipe, name, num_inference_steps=3)
        accelerate(pipe, compile=False)
        pipe.to(chip().device)
        for steps in (1, 3):
            with chip().watch() as seen:
                got = picture(pipe, name, num_inference_steps=steps, generator=torch.default_generator)
            syncs.append(len(seen.syncs))
        assert abs(got - expected).max() < 1e-4
        if syncs[1] > syncs[0]:
            raise Gap(f"{name} syncs {syncs[0]} times in one step and {syncs[1]} times in three")


def open_auto_compile_gate(accelerate):
    from transformers import CompileConfig, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, backend = LlamaForCausalLM(LlamaConfig(vocab_size=64, eos_token_id=None, **sizes)).eval(), counting_backend()
    ask = {"inputs": torch.tensor([[1, 5, 9]]), "max_new_tokens": 3, "do_sample": False}
    expected = model.generate(**ask)
    accelerated = accelerate(model, target="torch", strict=True)
    config = None if accelerated else CompileConfig(backend=backend)
    assert torch.equal(model.generate(**ask, cache_implementation="static", compile_config=config), expected)
    if not (accel_report(model).to_dict()["compiled_calls"] if accelerated else backend.calls):
        raise Gap("generate with a static cache ran eager on the CPU")


def outcome(name, way):
    """None for a pass, or the gap."""
    try:
        globals()[name.replace("-", "_")](enable_accel if way == "accelshim" else lambda obj, **options: None)
    except Gap as gap:
        return str(gap)
    return None


if __name__ == "__main__":
    ways, *names = sys.argv[1:]
    print(json.dumps({way: {name: outcome(name, way) for name in names} for way in ways.split(",")}))
