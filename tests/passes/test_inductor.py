import numpy as np
import pytest
import torch
import torch.nn.functional as F

from accelshim import accel_report, boundary, enable_accel
from accelshim.testing.pipelines import tiny_inputs, tiny_pipeline
from tests.passes.models import Stack, rows


@pytest.fixture(autouse=True)
def own_inductor_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))


def test_flux2_matches_eager():
    def picture(pipe):
        return pipe(**tiny_inputs("flux2-klein"), generator=torch.Generator().manual_seed(0))[0]

    pipe = tiny_pipeline("flux2-klein")
    expected = picture(pipe)
    enable_accel(pipe.transformer, target="inductor", strict=True)
    np.testing.assert_allclose(picture(pipe), expected, atol=1e-4)
    report = accel_report(pipe.transformer).to_dict()
    assert (report["target"], report["eager_calls"]) == ("inductor", 0)
    assert set(report["fusions"]) == {"rope"}


def test_new_lengths_new_weights_and_a_boundary():
    calls = []

    @boundary(like="x")
    def counted(x):
        calls.append(x.shape[1])
        return F.silu(x)

    model, twin = enable_accel(Stack(counted), target="inductor", strict=True), Stack(counted)
    with torch._inductor.config.patch(freezing=True):  # the user's own setting must not freeze our weights
        for count in (5, 6, 7, 9):
            torch.testing.assert_close(model(rows(count)), twin(rows(count)))
            for each in (model, twin):
                each.blocks[0].first.weight.data.mul_(1.5)
    assert calls == [5, 5, 6, 6, 7, 7, 9, 9]
    assert accel_report(model).to_dict()["traces"] == 2
