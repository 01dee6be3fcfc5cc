"""A model that we do not help costs almost nothing. Its work is counted, not timed."""

import sys
import warnings

import diffusers
import pytest
import torch
from torch.overrides import BaseTorchFunctionMode

from accelshim import AccelWarning, StrictError, enable_accel
from accelshim.dispatch import failures, meter
from tests.core.test_enable import Untraceable
from tests.core.twins import Twins, pixart, pixart_inputs, report, step


def calls_made(run):
    """Of functions, in Python and in C."""
    events = []
    sys.setprofile(lambda frame, event, arg: events.append(event))
    try:
        run()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


@pytest.fixture(autouse=True)
def _no_search_by_the_clock(monkeypatch):
    monkeypatch.setattr(failures, "_LONGEST_SECONDS", 1e6)


def denoiser():
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 1, "attention_head_dim": 32, "cross_attention_dim": 32}
    return diffusers.PixArtTransformer2DModel(num_layers=4, sample_size=16, **sizes).eval()


def denoise(model):
    latents, prompt = torch.ones(1, 4, 16, 16), torch.ones(1, 8, 32)
    return model(latents, encoder_hidden_states=prompt, timestep=torch.tensor([3])).sample


def with_recording_hooks():
    """A hook that keeps what it sees, on each Linear. No program can do that."""
    model, seen = denoiser(), {}
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda module, args, output: seen.update(last=output))
    return model


UNHELPED = {
    "hooks": (with_recording_hooks, torch.no_grad),
    "gradients": (denoiser, torch.enable_grad),
    "function-mode": (lambda: denoiser().requires_grad_(False), BaseTorchFunctionMode),
}


@pytest.mark.parametrize("name", UNHELPED)
def test_the_work_that_we_add(name):
    make, context = UNHELPED[name]
    with torch.random.fork_rng([]):
        ours, twin = enable_accel(make(), target="torch"), make()
    with context(), warnings.catch_warnings(action="ignore", category=AccelWarning):
        for _ in range(12):
            torch.testing.assert_close(denoise(ours), denoise(twin), rtol=1e-3, atol=1e-3)
    with context():
        added, stock = (calls_made(lambda m=model: [denoise(m) for _ in range(20)]) for model in (ours, twin))
    assert added < 1.03 * stock
    assert report(ours)["compiled_share"] < 0.5 and report(ours)["eager_calls"] >= 32


def test_the_meter_runs_on_few_calls(monkeypatch):
    meters, enter = [], meter.Meter.__enter__
    monkeypatch.setattr(meter.Meter, "__enter__", lambda self: meters.append(self) or enter(self))
    model = enable_accel(pixart(num_layers=1), target="torch", strict=True)
    for turn in range(40):  # as guidance in two passes does, each call takes another trace
        step(model, encoder_attention_mask=torch.ones(2, 5) if turn % 2 else None)
    assert len(meters) == 1
    for side in range(2, 60, 2):
        model(**pixart_inputs(width=side))
    assert len(meters) <= 6


class Switched(Untraceable):
    on = True

    def forward(self, x):
        return super().forward(x) if self.on else x


def failing(calls, **options):
    spoil = lambda model: model.transformer_blocks[1].ff.net.append(Switched())  # noqa: E731
    with pytest.warns(AccelWarning):
        twins = Twins.of_model(before=spoil, compiled=False, strict=False, target="torch", **options)
    for _ in range(calls):
        twins.check(compiled=False)
    return twins


def test_taking_out_what_failed_is_noticed_at_once():
    twins = failing(30)
    twins.both(lambda model: model.transformer_blocks[1].ff.net.pop(-1) and None)
    twins.check()
    before = report(twins.ours)["compiled_calls"]
    twins.check()
    assert report(twins.ours)["compiled_calls"] == before + 5, "the small regions that were dropped are back"


@pytest.mark.parametrize("by", ["calls", "clock"])
def test_any_other_change_is_noticed_in_time(by, monkeypatch):
    monkeypatch.setattr(failures, "_LONGEST_SECONDS", 0 if by == "clock" else 1e6)
    twins = failing(20)
    twins.both(lambda model: setattr(model.transformer_blocks[1].ff.net[-1], "on", False))
    for _ in range(64 * (by == "calls")):
        step(twins.ours)
    twins.check()


def test_a_model_that_was_all_eager_compiles_at_once_without_gradients_and_soon_when_frozen():
    model = enable_accel(pixart(num_layers=1), target="torch", strict=True)
    for _ in range(20):
        model(**pixart_inputs())
    step(model)
    assert report(model)["compiled_calls"] == 4
    for _ in range(4):
        model(**pixart_inputs())
    model.requires_grad_(False)
    for _ in range(65):
        model(**pixart_inputs())
    assert report(model)["compiled_calls"] > 4


def test_strict_raises_at_every_call_until_the_cause_is_gone():
    model = enable_accel(pixart(num_layers=1), target="torch", strict=True)
    model.transformer_blocks[0].ff.net.append(layer := Switched())
    for _ in range(6):
        with pytest.raises(StrictError):
            step(model)
    layer.on = False
    step(model)
    assert report(model)["model_calls"] == 1
