"""The attention registry. The vendors' kernels are stand-ins, on the emulated device."""

import functools
import os
import warnings

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from accelshim import AccelWarning, enable_accel
from accelshim.adapters.compat.diffusers import attention_dispatch
from accelshim.base.errors import OptionError, UnavailableError
from accelshim.devices import attention, register_attention
from accelshim.testing.stand_ins import stand_in
from tests.devices.pictures import LATENT, assert_same, build, distance, draw, pair, report
from tests.devices.remote import on

NAME = "pixart-sigma"
PADDING = torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]], dtype=torch.bool).view(2, 1, 1, 5)
CASES = {
    "plain": {},
    "scaled": {"scale": 1},
    "padding": {"mask": PADDING},
    "additive padding": {"mask": (~PADDING) * -10000.0},
    "bias": {"mask": torch.linspace(-1, 1, 15).view(3, 5)},
    "a query that sees nothing": {"mask": torch.ones(3, 5, dtype=torch.bool).tril(-1)},
    "causal": {"causal": True},
    "grouped": {"key_heads": 2},
}


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(attention, "_kernels", attention.registered())


def assert_as_sdpa(name, place, mask=None, scale=None, causal=False, key_heads=4, queries=3):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, 4, queries, 8), (2, key_heads, 5, 8), (2, key_heads, 5, 8)]
    tensors = [torch.randn(shape, generator=generator) for shape in shapes]
    expected = sdpa(*tensors, mask, is_causal=causal, scale=scale, enable_gqa=True)
    moved = [None if tensor is None else tensor.to(place) for tensor in (*tensors, mask)]
    torch.testing.assert_close(attention.attend(*moved, scale, causal, name).cpu(), expected)


@pytest.mark.parametrize("case", CASES)
def test_math(case):
    assert_as_sdpa("math", "cpu", **CASES[case])


@on("npu", alone=True)
def test_the_vendors_kernels(device):
    assert attention.select("auto", "npu").name == "sdpa"
    for package, name in (("torch_npu", "torch_npu"), ("mindiesd", "mindie")):
        calls = stand_in(package).attention_calls
        assert (attention.select("auto", "npu").name, attention.select("auto", "cpu").name) == (name, "sdpa")
        for case, keywords in CASES.items():
            calls.clear()
            assert_as_sdpa(name, "npu", **keywords)
            assert len(calls) == (case != "bias"), case
        with device.watch():
            attention.attend(*[torch.ones(2, 1, 5, 8, device="npu")] * 3, CASES["additive padding"]["mask"].to("npu"))
        assert not device.syncs

    assert_as_sdpa("mindie", "npu", mask=PADDING, queries=4000)  # by its own choice it would ignore the mask
    os.environ["MINDIE_SD_FA_TYPE"] = "ascend_laser_attention"
    calls.clear()
    assert_as_sdpa("mindie", "npu", mask=PADDING)
    assert not calls


@on("npu", alone=True)
def test_mindie_never_takes_its_lossy_kernel_unasked(device):
    calls = stand_in("mindiesd").attention_calls
    from mindiesd import attention_forward

    query, key = torch.zeros(1, 1, 4000, 8).bfloat16().to("npu"), torch.zeros(1, 1, 2, 8).bfloat16().to("npu")
    beyond_fp16 = key + 2.0**20
    assert attention_forward(query, key, beyond_fp16, head_first=True).cpu().isinf().all()  # the trap
    assert (attention.attend(query, key, beyond_fp16).cpu() == 2.0**20).all()
    assert calls[-1]["kernel"] == "fused_attn_score"


@on("npu", alone=True)
def test_an_ascend_310_gets_sdpa(device):
    stand_in("torch_npu").ascend_310 = True
    assert attention.select("auto", "npu").name == "sdpa"
    with pytest.raises(UnavailableError, match="not supported on this chip"):
        attention.select("torch_npu", "npu")

    stand_in("mindiesd").ascend_310 = True
    from mindiesd import attention_forward

    x = torch.randn(1, 4, 4, 8).to("npu")
    assert not torch.allclose(attention_forward(x, x, x, head_first=True).cpu(), sdpa(x, x, x).cpu())  # the trap
    with warnings.catch_warnings(record=True, action="always") as caught:
        for keywords in CASES.values():
            assert_as_sdpa("auto", "npu", **keywords)
    [warning] = [each for each in caught if each.category is AccelWarning]
    assert "so SDPA runs" in str(warning.message)


def counted(calls, query, key, value, **options):
    calls.append(query.shape)
    return sdpa(query, key, value, **options)


@pytest.mark.parametrize(
    "options", [{"compile": False}, {"target": "torch"}, {"target": "torch", "disable": ["fusions"]}]
)
def test_a_users_kernel_runs_eager_and_compiled(options):
    register_attention("mine", functools.partial(counted, calls := []))
    assert attention.select("auto", "cpu").name == "sdpa"
    pipe, twin = pair(NAME, "cpu", **{"compile": True, **options}, attention="mine", strict=True)
    draw(pipe, NAME, **LATENT)
    calls.clear()
    assert_same(draw(pipe, NAME, **LATENT), draw(twin, NAME, **LATENT))
    assert sum(shape[2] == 16 for shape in calls) == 2 * 2 * 2  # steps, blocks, and self and cross attention
    register_attention("mine", lambda query, *others, **options: query)
    assert distance(draw(pipe, NAME, **LATENT), draw(twin, NAME, **LATENT)) > 1e-3


@pytest.mark.parametrize("options", [{"compile": False}, {"compile": True, "target": "torch"}])
def test_a_kernel_that_the_user_chose_is_not_overridden(options, monkeypatch):
    registry = attention_dispatch()._AttentionBackendRegistry  # set_attention_backend also sets this default
    monkeypatch.setattr(registry, "_active_backend", registry._active_backend)
    register_attention("mine", functools.partial(counted, calls := []), priority=50)
    pipe, twin = pair("flux", "cpu", strict=True, **options)

    def ran_mine():
        calls.clear()
        got, count = draw(pipe, "flux", **LATENT), len(calls)
        assert_same(got, draw(twin, "flux", **LATENT))
        return count > 0

    assert ran_mine()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert not ran_mine()
    for backend in ("_native_math", "native"):
        pipe.transformer.set_attention_backend(backend)
        assert not ran_mine()
    pipe.transformer.reset_attention_backend()
    assert ran_mine()
    assert options["compile"] or any("you chose its kernel" in note["reason"] for note in report(pipe)["notes"])


def test_a_named_kernel_gives_way_to_a_choice_but_not_to_one_exclusion():
    register_attention("mine", functools.partial(counted, calls := []))
    with sdpa_kernel(SDPBackend.MATH):
        assert_as_sdpa("mine", "cpu")
    assert not calls
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        assert_as_sdpa("mine", "cpu")
    assert calls


def test_auto_goes_by_priority_and_probe():
    probed = []
    register_attention("low", sdpa, priority=5)
    register_attention("elsewhere", sdpa, priority=99, devices=["cuda"])
    register_attention("broken", sdpa, priority=98, probe=lambda: probed.append(1) or "install libfast")
    assert attention.select("auto", "cpu").name == "sdpa"
    register_attention("high", sdpa, priority=11)
    assert attention.select("auto", "cpu").name == "high" and probed == [1]
    with pytest.raises(UnavailableError, match="install libfast"):
        attention.select("broken", "cpu")


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("mindie", UnavailableError, r"MindIE-SD \(mindiesd\).*Valid choices here: auto, sdpa, math"),
        ("torch_npu", UnavailableError, "torch-npu"),
        ("spda", OptionError, "Did you mean 'sdpa'"),
        ("diffusers:sage", UnavailableError, "sageattention"),
        ("diffusers:nothing", OptionError, "diffusers:flash"),
    ],
)
def test_naming_a_missing_kernel(name, error, message):
    with pytest.raises(error, match=message):
        enable_accel(build("ddpm"), attention=name)


@pytest.mark.parametrize("wrong", [{"name": "sdpa"}, {"name": "auto"}, {"function": None}, {"priority": "high"}])
def test_registering_a_bad_kernel(wrong):
    with pytest.raises(OptionError):
        register_attention(**{"name": "mine", "function": sdpa, **wrong})


@pytest.mark.parametrize("name", ["flux", NAME])
def test_the_bridge_to_diffusers_dispatcher(name):
    pipe, twin = pair(name, "cpu", attention="diffusers:_native_math")
    with torch.profiler.profile() as profile:
        got = draw(pipe, name, **LATENT)
    assert_same(got, draw(twin, name, **LATENT))
    kernels = {event.name for event in profile.events() if "_scaled_dot_product" in event.name}
    assert kernels == {"aten::_scaled_dot_product_attention_math"} and "attention" in report(pipe)["adapters"]
