"""Each adapter by itself, and what a user does to an enabled pipeline afterwards."""

import concurrent.futures
import contextlib
import copy
import dataclasses
import functools
import inspect
import pickle
import types

import numpy as np
import pytest
import torch

from accelshim import AccelWarning, disable_accel, enable_accel, get_device, register_device
from accelshim.adapters.repairs import host_rng
from accelshim.testing import Refused
from accelshim.testing.pipelines import tiny_inputs
from tests.devices.one_region import Model
from tests.devices.pictures import LATENT, assert_portable, assert_same, build, distance, draw, pair, report
from tests.devices.remote import on

NAME = "pixart-sigma"
X = torch.linspace(-2, 3, 12).view(3, 4).flip(1)


def rotor(x):
    return torch.polar(torch.ones_like(x), x)


def integers(x):
    return (x * 10).long()


EXPRESSIONS = {
    "double": lambda x: (x.double() * 3).sin(),
    "float64 factory": lambda x: torch.outer(x[0], torch.arange(4, dtype=torch.float64, device=x.device)),
    "float64 literal": lambda x: x + torch.tensor(np.linspace(0, 1, 4), device=x.device),
    "float64 upload": lambda x: x * torch.from_numpy(np.arange(4.0)).to(x.device),
    "float64 reduction": lambda x: x.sum(0, dtype=torch.float64) + x.softmax(0, dtype=torch.float64),
    "complex product": lambda x: torch.view_as_real(torch.view_as_complex(x.view(3, 2, 2)) * rotor(x[:, :2]).conj()),
    "complex sum": lambda x: (rotor(x) - 2j * rotor(2 * x) + 1).imag,
    "complex moves": lambda x: torch.cat([-rotor(x).flip(0), rotor(x).roll(1, 1).repeat(2, 1)]).real,
    "complex lookups": lambda x: rotor(x).gather(1, x.argsort(1))[torch.tensor([2, 0], device=x.device)].imag,
    "complex choice": lambda x: torch.where(x > 0, rotor(x), 1j).imag,
    "int64": lambda x: (integers(x).abs() // 3 + torch.arange(4, device=x.device)).cumsum(1),
    "int64 from the host": lambda x: integers(x) + (torch.arange(4) * 2).to(x.device),
    "int64 in place": lambda x: integers(x).add_(2).clamp_(min=0),
    "int64 sort": lambda x: integers(x).sort(stable=True).indices,
    "quantile": lambda x: x.quantile(0.7, dim=1),
    "noise": lambda x: torch.randn_like(x) + torch.rand(4, device=x.device) + torch.empty_like(x).uniform_(),
}
ON_THE_HOST = {
    "fft": lambda x: torch.fft.ifft(torch.fft.fft(x) * 2).real,
    "beyond int32": lambda x: integers(x) + 2**40,
}
EAGER_ONLY = {  # a region that holds one of these falls back, for this reason
    "float64 literal": "float64",
    "float64 upload": "float64",
    "complex moves": "complex",
    "complex choice": "complex",
    "fft": "complex",
    "noise": "noise from the host",
    "beyond int32": "int64",
}


def seeded(model, x, function):
    torch.manual_seed(0)
    return model(x, function)


def assert_narrowed(got, expected):
    torch.testing.assert_close(got.cpu(), expected.float() if expected.is_floating_point() else expected)


@on("mychip")
@pytest.mark.parametrize("name", [*EXPRESSIONS, *ON_THE_HOST])
def test_eager_code_is_repaired(device, name):
    function = (EXPRESSIONS | ON_THE_HOST)[name]
    model = enable_accel(Model(), device=device.device, compile=False)
    with pytest.raises(Refused):
        function(X.to(device.device))
    expected = seeded(Model(), X, function)
    for mode in (torch.no_grad, torch.inference_mode):
        with device.watch(), mode():
            got = seeded(model, X.to(device.device), function)
        assert bool(device.syncs) == (name in ON_THE_HOST) == bool(report(model)["notes"])
        assert got.device == device.device
        assert_narrowed(got, expected)


@on("mychip")
@pytest.mark.parametrize("name", [*EXPRESSIONS, *ON_THE_HOST])
def test_compiled_code_is_repaired(device, name):
    function = (EXPRESSIONS | ON_THE_HOST)[name]
    model = enable_accel(Model(), device=device.device)
    with pytest.warns(AccelWarning, match=EAGER_ONLY[name]) if name in EAGER_ONLY else contextlib.nullcontext():
        assert_narrowed(seeded(model, X.to(device.device), function), seeded(Model(), X, function))
    assert bool(report(model)["fallbacks"]) == (name in EAGER_ONLY), report(model)["fallbacks"]


@on("mychip")
def test_a_swept_number_reaches_the_device(device):
    model, twin = enable_accel(Model(), device=device.device, strict=True), Model()
    for scale in (1.0, 0.5, 0.25, 0.7):
        function = functools.partial(torch.mul, other=scale)
        assert_narrowed(model(X.to(device.device), function), twin(X, function))
    assert report(model)["traces"] == 2


@on("mychip")
def test_a_float64_buffer_gets_its_precision_back_on_the_cpu(device):
    model, table = Model(), torch.tensor([1 / 3], dtype=torch.float64)
    model.register_buffer("table", table.clone())
    enable_accel(model, device=device.device, compile=False)
    assert model.table.dtype is torch.float32
    assert torch.equal(model.to("cpu").table, table)


def test_the_cpu_needs_next_to_nothing():
    seen = report(pair(NAME, "cpu")[0])
    assert seen["adapters"] == ["begin_index"] and seen["skipped_adapters"]["float64"] == "cpu has it"


@on("npu")
def test_moving_after_enabling_and_back(device):
    pipe, twin = pair("flux", None)
    expected = draw(twin, "flux")
    pipe.to(device.device)
    assert "host_rng" in report(pipe)["adapters"] and report(pipe)["device"] == "npu"
    assert_portable(device, pipe, twin, tiny_inputs("flux"), (1, 2))
    pipe.to("cpu")
    assert "host_rng" not in report(pipe)["adapters"]
    assert np.array_equal(draw(pipe, "flux"), expected)


@on("npu", alone=True)
def test_disabling_leaves_no_trace(device):
    pipe = build(NAME)
    classes = [type(part) for part in (pipe, *pipe.components.values())]
    before = [dict(vars(cls)) for cls in classes]
    signatures = [inspect.signature(each) for each in (pipe.__call__, pipe.scheduler.step)]
    enable_accel(pipe, device=device.device, compile=False, text_encoders="host")

    def inside(*args):
        assert [inspect.signature(each) for each in (pipe.__call__, pipe.scheduler.step)] == signatures

    draw(pipe, NAME, callback=inside)
    disable_accel(pipe)
    for cls, members in zip(classes, before, strict=True):
        assert {name: member for name, member in vars(cls).items() if callable(member)}.items() <= members.items()
    assert pipe.text_encoder.device == device.device
    with pytest.raises(Refused):
        draw(pipe, NAME)


@on("npu")
def test_other_pipelines_and_copies_are_not_touched(device):
    pipe, other = pair(NAME, device.device)
    for stock in (other.to(device.device), copy.deepcopy(pipe), pickle.loads(pickle.dumps(pipe))):
        with pytest.raises(Refused):
            draw(stock, NAME)


@on("npu")
def test_a_call_that_fails_leaves_nothing_in_force(device):
    pipe, twin = pair(NAME, device.device)
    with pytest.raises(ZeroDivisionError):
        draw(pipe, NAME, callback=lambda *args: 1 / 0)
    with pytest.raises(Refused):
        torch.randn(2, device=device.device)
    assert_same(draw(pipe, NAME), draw(twin, NAME))


@on("npu")
def test_threads_with_their_own_generators(device):
    def with_seed(pipe, seed):
        return draw(pipe, NAME, generator=torch.Generator().manual_seed(seed), **LATENT)

    (first, twin), (second, _) = (pair(NAME, device.device, "DDPMScheduler") for _ in range(2))
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for seed, got in enumerate(pool.map(with_seed, (first, second), (0, 1))):
            assert_same(got, with_seed(twin, seed))


@on("mychip", alone=True)
def test_host_rng_is_optional_where_the_device_has_its_own(device):
    register_device(dataclasses.replace(get_device("cuda"), name="mychip", default_target="torch"))
    pipe, twin = pair(NAME, device.device, "DDPMScheduler")
    expected = draw(twin, NAME)
    assert report(pipe)["adapters"] == ["begin_index"]
    assert distance(draw(pipe, NAME), expected) > 0.1
    assert_same(draw(enable_accel(pipe, compile=False, host_rng=True, text_encoders="host"), NAME), expected)

    model, noise = enable_accel(Model(), device=device.device), torch.randn_like
    assert not torch.equal(seeded(model, X.to(device.device), noise).cpu(), seeded(Model(), X, noise))
    with pytest.warns(AccelWarning, match="noise from the host"):  # and not the trace that was just stored
        assert_narrowed(
            seeded(enable_accel(model, host_rng=True), X.to(device.device), noise), seeded(Model(), X, noise)
        )


def test_a_callers_generator_on_the_device_draws_there():
    """The emulated device has no generators, so this asks the rule itself."""
    place = torch.device("cuda")
    kwargs = {"generator": types.SimpleNamespace(device=place), "device": place}
    assert host_rng._draw_on_host(lambda *call: call[2], torch.ops.aten.randn.generator, ([2],), kwargs) is kwargs


@on("npu")
def test_host_rng_can_be_turned_off(device):
    with pytest.raises(Refused, match="rng"):
        draw(pair(NAME, device.device, host_rng=False)[0], NAME)


@on("neuron")
@pytest.mark.parametrize("name", ["sd3", "qwen-image", NAME])
def test_text_encoders_stay_on_the_host_on_request(device, name):
    pipe, twin = pair(name, device.device, text_encoders="host")
    assert_same(draw(pipe, name), draw(twin, name))
    pipe.to("cpu").to(device.device)
    assert pipe.text_encoder.device.type == "cpu" and pipe.transformer.device == device.device


@on("neuron")
def test_embeddings_can_be_made_ahead_and_decoded_afterwards(device):
    def by_parts(pipe):
        embeds, mask, *_ = pipe.encode_prompt("fog", False, clean_caption=False, max_sequence_length=8)
        given = {"prompt": None, "prompt_embeds": embeds, "prompt_attention_mask": mask, "guidance_scale": 1}
        latents = torch.from_numpy(draw(pipe, NAME, **given, **LATENT))
        return pipe.vae.decode(latents.to(pipe.device)).sample.cpu().numpy()

    with torch.no_grad():
        assert_same(*map(by_parts, pair(NAME, device.device)))


@on("npu")
@pytest.mark.parametrize("how", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_offloading(device, how):
    pipe, twin = pair("flux", None)
    getattr(pipe, how)(device=device.device)
    for _ in range(2):
        assert_same(draw(pipe, "flux"), draw(twin, "flux"))
    assert report(pipe)["device"] == "npu"


@on("mychip")
def test_bfloat16(device):
    pipe, twin = (each.to(dtype=torch.bfloat16) for each in pair("flux", device.device))
    assert distance(draw(pipe, "flux"), draw(twin, "flux")) < 2e-2
