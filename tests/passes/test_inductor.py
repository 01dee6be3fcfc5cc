import numpy as np
import pytest
import torch
import torch.nn.functional as F

from accelshim import AccelError, AccelWarning, accel_report, boundary, enable_accel, export
from accelshim.testing.pipelines import tiny_inputs, tiny_pipeline
from tests.core.twins import finish, start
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


def run(model, counts=(5, 6, 9), twin=None):
    for count in counts:
        torch.testing.assert_close(model(rows(count)), (twin or Stack())(rows(count)))
    report = accel_report(model).to_dict()
    assert report["compiled_calls"] > 0 == report["eager_calls"]
    return report


def test_a_new_process_neither_traces_nor_compiles(tmp_path):
    """Not even if Inductor's own cache is gone. Its compiler is never run, so nothing new is built in that folder."""
    assert (
        run(enable_accel(Stack(F.tanh), target="inductor", strict=True, cache_dir=tmp_path), twin=Stack(F.tanh))[
            "traces"
        ]
        == 2
    )
    code = f"""
        from tests.passes.test_inductor import F, Stack, run
        import torch._inductor.config
        torch._inductor.config.load_config({torch._inductor.config.save_config()!r})  # torchao's tests change it
        torch.set_num_threads({torch.get_num_threads()})
        model, twin = Stack(F.tanh), Stack(F.tanh)
        for each in (model, twin):
            each.blocks[0].first.weight.mul_(1.5)
        print(json.dumps(run(enable_accel(model, target="inductor", strict=True), (5, 11, 3), twin)))
    """
    warm = finish(start(code, ACCELSHIM_CACHE_DIR=tmp_path, TORCHINDUCTOR_CACHE_DIR=tmp_path / "empty"))
    assert (warm["traces"], warm["builds"], warm["cache_hits"]) == (0, 0, 2), warm["notes"]
    assert not list(tmp_path.rglob("*.so"))


def test_what_is_stored_serves_only_the_same_code_settings_and_threads(tmp_path):
    def traces(*betweens):
        model = enable_accel(Stack(*betweens), target="inductor", strict=True, cache_dir=tmp_path)
        return run(model, [5], Stack(*betweens))["traces"]

    assert (traces(), traces(), traces(F.relu)) == (1, 0, 1)
    with torch._inductor.config.patch(size_asserts=False):
        assert traces() == 1
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(threads + 1)
        assert traces() == 1
    finally:
        torch.set_num_threads(threads)
    for entry in tmp_path.glob("artifact-*"):
        entry.unlink()
    assert (traces(), traces()) == (1, 0)


def test_a_replaced_operator_does_not_get_into_inductors_own_decompositions(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__truediv__", lambda self, other: self.div(2 * other))
    with torch.no_grad(), pytest.warns(AccelWarning, match="__truediv__"):
        torch.testing.assert_close(enable_accel(Stack(F.silu), target="inductor")(rows()), Stack(F.silu)(rows()))


def test_it_cannot_be_exported(tmp_path):
    with pytest.raises(AccelError, match="keeps its own cache"):
        export(enable_accel(Stack(), target="inductor"), tmp_path / "model.accelshim", {"x": rows()})
