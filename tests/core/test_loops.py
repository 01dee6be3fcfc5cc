"""Python loops over a size: short ones are unrolled, and around a long one the block's parts compile."""

import copy

import pytest
import torch
import transformers
from torch import nn

from accelshim import enable_accel
from tests.core.edits import Host
from tests.core.test_same_as_eager import _no_grad, notes  # noqa: F401
from tests.core.twins import error, report


class Scan(nn.Module):
    """A recurrence over pieces of `step` elements along `dim`."""

    def __init__(self, dim, step):
        super().__init__()
        self.before, self.after, self.dim, self.step = nn.Linear(8, 8), nn.Linear(8, 8), dim, step

    def forward(self, x):
        x, state = self.before(x), 0
        for start in range(0, x.shape[self.dim], self.step):
            state = state / 2 + x.transpose(0, self.dim)[start : start + self.step].sum(0)
        return self.after(state)


class Pair:
    """`run(model, ...)` on an enabled model and on its twin."""

    def __init__(self, twin, run, **options):
        self.twin, self.run = twin.eval(), run
        self.ours = enable_accel(copy.deepcopy(twin), **{"strict": True, "target": "torch", **options})

    def __call__(self, *args):
        """The traces that it took, and whether any block ran as Python."""
        before, got = report(self.ours), self.run(self.ours, *args)
        after = report(self.ours)
        assert error(got, self.run(self.twin, *args)) < 1e-4
        assert after["compiled_calls"] > before["compiled_calls"] and not after["fallbacks"]
        return after["traces"] - before["traces"], after["eager_calls"] > before["eager_calls"]


def scanning(dim, step, folder, **options):
    def run(model, *shape):
        return model(torch.randn(*shape, 8, generator=torch.Generator().manual_seed(0)))[0]

    return Pair(Host(Scan(dim, step)), run, cache_dir=folder, **options)


def test_a_long_loop_costs_no_trace_for_each_length_and_a_short_one_still_compiles(tmp_path):
    pair = scanning(1, 16, tmp_path)
    assert pair(2, 40)[1]
    assert "it loops in Python over a size" in notes(pair.ours) and "test_loops.py:" in notes(pair.ours)
    for length in range(20, 30):
        assert pair(2, length) == (0, True)
    assert pair(2, 5) == (1, False)
    assert [pair(2, length) for length in (9, 50, 7)] == [(0, False), (0, True), (0, False)]
    assert pair(2, 1) == (1, False)


@pytest.mark.parametrize("length", [5, 40])
def test_the_bits_do_not_depend_on_earlier_lengths(tmp_path, length):
    pair = scanning(1, 16, tmp_path, strict=False, target="native")
    first = pair.run(pair.ours, 2, length)
    for other in [30] * 12 + [3]:
        pair(2, other)
    assert torch.equal(pair.run(pair.ours, 2, length), first)
    assert "too small" not in notes(pair.ours)


def test_a_loop_over_a_small_batch_is_unrolled(tmp_path):
    pair = scanning(0, 1, tmp_path)
    assert [pair(rows, 3)[1] for rows in (2, 9, 4)] == [False, True, False]


def test_mamba_needs_no_trace_for_a_new_length(tmp_path):
    config = transformers.MambaConfig(hidden_size=8, state_size=4, num_hidden_layers=1, vocab_size=20)
    model = transformers.MambaForCausalLM(config)
    pair = Pair(model, lambda model, count: model(torch.arange(count)[None], use_cache=False)[0], cache_dir=tmp_path)
    pair(6)
    assert pair(11) == (0, True)
    assert not pair(1)[1]


_SIZES = {"depth": 2, "num_heads": 2, "hidden_size": 16, "patch_size": 2, "temporal_patch_size": 1}
_VISION = {
    "qwen2_vl": ("Qwen2VisionTransformerPretrainedModel", {"embed_dim": 16}),
    "qwen2_5_vl": ("Qwen2_5_VisionTransformerPretrainedModel", {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": ("Qwen3VLVisionModel", {"deepstack_visual_indexes": [], "num_position_embeddings": 16}),
}


@pytest.mark.parametrize("kind", _VISION)
def test_attention_that_is_split_by_image_sizes_compiles(tmp_path, kind):
    def run(model, *sizes):
        grid = torch.tensor([[1, *size] for size in sizes])
        patches = torch.randn(int(grid.prod(1).sum()), 12, generator=torch.Generator().manual_seed(0))
        return model(patches, grid).pooler_output

    name, more = _VISION[kind]
    cls = getattr(getattr(getattr(transformers.models, kind), f"modeling_{kind}"), name)
    narrow = {} if kind == "qwen2_vl" else {"intermediate_size": 16, "out_hidden_size": 16}
    pair = Pair(cls._from_config(cls.config_class(**_SIZES, **more, **narrow)), run, cache_dir=tmp_path)
    assert not pair((4, 4), (2, 6))[1]
    assert pair((8, 6), (4, 2)) == (0, False)
    if kind == "qwen2_vl":  # more pieces than are worth a trace
        assert pair(*[(2, 2)] * 9)[1]
        assert pair((2, 4), (6, 6)) == (0, False)
