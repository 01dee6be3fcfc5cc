"""The vendors' compilers, against stand-ins that enforce their documented contracts. None of this is hardware."""

import os
import sys
import warnings
from pathlib import Path

import pytest
import torch

from accelshim import AccelWarning, StrictError, boundary, enable_accel
from accelshim.base.errors import UnavailableError
from accelshim.dispatch import dispatcher
from accelshim.testing.stand_ins import mindie, stand_in
from tests.devices.one_region import Model
from tests.devices.pictures import LATENT, assert_same, draw, pair, report
from tests.devices.remote import on

NAME = "pixart-sigma"


def assert_as_eager(model, rows=3, **keywords):
    x = torch.linspace(-1, 1, 4 * rows).view(rows, 4)
    torch.testing.assert_close(model(x.to(model.device), **keywords).cpu(), Model()(x, **keywords))


def assert_compiled_pipeline(device, name, target, log, **options):
    pipe, twin = pair(name, device.device, compile=True, strict=True, **options)
    assert_same(draw(pipe, name, **LATENT), draw(twin, name, **LATENT))
    seen, built = report(pipe), len(log.builds)
    assert seen["target"] == target and seen["compiled_calls"] and not seen["eager_calls"]
    assert built and all(build.fullgraph and build.runs > 1 for build in log.builds)
    for each in (pipe, twin):
        each.transformer.transformer_blocks[1].ff.net[2].weight.data.mul_(3)
    assert_same(draw(pipe, name, **LATENT), draw(twin, name, **LATENT))
    assert len(log.builds) == built
    return seen


@on("neuron", alone=True)
def test_neuron_compiles_a_pipeline(device, tmp_path):
    log = stand_in("torch_neuronx")
    seen = assert_compiled_pipeline(device, NAME, "neuron", log, cache_dir=tmp_path)
    assert seen["builds"] == len(log.builds) and list((tmp_path / "neuron").glob("*.neff"))
    assert all(build.settings["model_name"].startswith("accelshim_") for build in log.builds)
    assert not any("split" in op or "chunk" in op for build in log.builds for op in build.ops)


@on("neuron", alone=True)
def test_neurons_contract(device, tmp_path):
    os.environ["TORCH_NEURONX_NEFF_CACHE_DIR"] = str(tmp_path)
    log = stand_in("torch_neuronx")
    model = enable_accel(Model(), device="neuron", strict=True)
    with torch.inference_mode():
        for rows in (3, 5, 3):
            assert_as_eager(model, rows)
    assert [build.settings["cached"] for build in log.builds] == [False, False]
    assert_as_eager(enable_accel(Model(), device="neuron", strict=True))
    assert log.builds[2].settings["cached"] and len(list(Path(tmp_path).glob("*.neff"))) == 2

    def long_sort(x):
        return x.flatten().sort().values

    with pytest.raises(StrictError, match=r"the neuron compiler failed.*sort"):
        assert_as_eager(model, 4097, then=long_sort)
    with pytest.warns(AccelWarning, match="sort"):
        assert_as_eager(enable_accel(model), 4097, then=long_sort)

    @boundary(like="x")
    def halve(x):
        return x / 2

    log.builds.clear()
    assert_as_eager(enable_accel(model, strict=True), then=lambda x: halve(x).sin())
    assert len(log.builds) == 2

    assert_as_eager(enable_accel(model, target="torch", strict=True))
    os.environ["ACCELSHIM_DISABLE_COMPILE"] = "1"
    assert_as_eager(enable_accel(model))
    assert len(log.builds) == 2 and "host_rng" in report(model)["adapters"]


@on("npu", alone=True)
def test_mindie_compiles_a_pipeline(device):
    log = stand_in("mindiesd")
    assert_compiled_pipeline(device, NAME, "mindie", log, disable=["rope"])
    on = {name for name, value in log.builds[0].settings.items() if value}
    assert on == {"enable_rms_norm", "enable_adalayernorm", "enable_mul_add"}
    assert not any("accelshim" in op for build in log.builds for op in build.ops)
    assert len(log.attention_calls) >= 2 * 2 * 2  # calls, steps and blocks

    with pytest.warns(AccelWarning, match="reads its fusion switches once.*rope"):
        assert_as_eager(enable_accel(Model(), device="npu", strict=True))


@on("npu", alone=True)
def test_mindie_on_a_torch_that_it_refuses(device):
    mindie.REFUSED_TORCH = "2.0"
    stand_in("mindiesd")
    model = enable_accel(Model(), device="npu", strict=True)
    assert_as_eager(model)
    assert report(model)["target"] == "torch" and "attention" not in report(model)["adapters"]
    with pytest.raises(UnavailableError, match="no build for torch"):
        enable_accel(model, target="mindie")


@on("npu", alone=True)
def test_ascend_without_mindie(device):
    log = stand_in("torch_npu")
    model = enable_accel(Model(), device="npu", strict=True)
    assert_as_eager(model)
    assert report(model)["target"] == "torch" and not log.builds
    with pytest.raises(UnavailableError, match="MindIE-SD"):
        enable_accel(model, target="mindie")
    with pytest.raises(UnavailableError, match="compiles for npu, not cpu"):
        enable_accel(Model(), target="torchair")

    assert_as_eager(enable_accel(model, target="torchair", strict=True))
    os.environ["TORCHINDUCTOR_NPU_BACKEND"] = "mlir"
    assert_as_eager(enable_accel(model, target="npu_inductor", strict=True))
    assert [(build.backend, build.runs) for build in log.builds] == [("npu", 2), ("inductor", 2)]
    assert log.builds[1].settings == {"generator": "mlir", "freezing": False}
    for generator in ("ascendc", "triton_experimental"):
        os.environ["TORCHINDUCTOR_NPU_BACKEND"] = generator
        assert_as_eager(enable_accel(Model(), device="npu", target="npu_inductor", strict=True))
    os.environ["TORCHINDUCTOR_NPU_BACKEND"] = "milr"
    with pytest.raises(UnavailableError, match="default, mlir, dvm"):
        enable_accel(Model(), device="npu", target="npu_inductor")


@on("npu", alone=True)
def test_the_mindie_stand_in_has_the_documented_traps(device):
    """Or the tests above would pass whatever the target did."""
    stand_in("mindiesd")
    backend, x = sys.modules["mindiesd.compilation"].MindieSDBackend(), torch.ones(1, 4, device="npu")
    layer = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU("tanh")).to("npu")
    with torch.no_grad():
        compiled = torch.compile(layer, backend=backend)
        first = compiled(x).cpu()
        assert not torch.allclose(first, layer(x).cpu())
        layer[0].weight.mul_(2)
        assert torch.equal(compiled(x).cpu(), first)
        with pytest.raises(Exception, match="mode"):
            torch.compile(torch.nn.Tanh().forward, backend=backend, mode="reduce-overhead")(x)


@on("mychip")
def test_past_a_number_of_shapes_a_region_runs_eager_with_one_warning(device):
    model, most = enable_accel(Model(), device=device.device), dispatcher.MOST_STATIC_TRACES
    assert f"{most} shapes" in (Path(__file__).parents[2] / "docs/devices.md").read_text()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (*range(1, most + 4), 1):
            assert_as_eager(model, rows)
    [warning] = [each for each in caught if each.category is AccelWarning]
    assert f"{most} shapes" in str(warning.message)
    seen = report(model)
    assert (seen["traces"], seen["compiled_calls"], seen["eager_calls"], len(seen["fallbacks"])) == (
        most,
        most + 1,
        3,
        1,
    )
