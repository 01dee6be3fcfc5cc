"""Buckets, and the tensors that go in and out of them."""

import pytest
import torch

from accelshim.base.errors import ForbiddenError
from accelshim.compiler.padding.padder import NotProvenError
from accelshim.compiler.targets.torch import TorchTarget
from accelshim.testing.stand_ins import stand_in
from tests.devices.remote import on
from tests.padding.harness import Traced, dynamic


def append(cache, new):
    cache = torch.cat([cache, new], 1)
    return cache, cache.softmax(1)[:, -1]


def test_lengths_share_buckets_and_the_batch_is_not_padded():
    traced = Traced(lambda x: x.softmax(1))
    for length, capacity in [(2, 16), (16, 16), (17, 64), (65, 256), (200, 256), (257, 512)]:
        x = dynamic(torch.randn(3, length), 0, 1)
        torch.testing.assert_close(result := traced(x), x.softmax(1))
        assert result.untyped_storage().nbytes() == 3 * capacity * 4
    assert traced.buckets == 4


def test_a_growing_cache_changes_its_bucket_once_past_256():
    traced, ours = Traced(append), torch.randn(2, 3, 4)
    theirs, counts = ours, []
    for _ in range(260):
        new = torch.randn(2, 1, 4)
        held, copy = ours, ours.clone()
        (ours, result), (theirs, expected) = traced(dynamic(ours.detach(), 1), new), append(theirs, new)
        torch.testing.assert_close((ours, result, held), (theirs, expected, copy))
        counts.append(len({bucket.digest for runner in traced.runners for bucket in runner.loader.buckets()}))
    assert counts == [1] * 253 + [2] * 7


def test_results_that_share_padded_memory_are_refused():
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=NotProvenError.__name__):
        Traced(lambda x: (y := x + 1, y[:, 1:]))(dynamic(torch.randn(2, 5), 1))


def test_a_bucket_is_built_once_and_then_found_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(TorchTarget, "build", lambda self, program, context: b"binary")  # an empty one is not counted
    for count in ("builds", "cache_hits"):
        traced = Traced(lambda x: x.sum(1), cache_dir=tmp_path)
        for length in (5, 9, 16):
            x = dynamic(torch.randn(2, length), 1)
            torch.testing.assert_close(traced(x), x.sum(1))
            traced.compiler.forbidden = True
        assert traced.ledger.totals[count] == traced.ledger.totals["builds"] + traced.ledger.totals["cache_hits"] == 1
        with pytest.raises(ForbiddenError):
            traced(dynamic(torch.randn(2, 17), 1))


@on("neuron")
def test_a_sliding_window_stays_on_the_device(device):
    traced = Traced(lambda cache, new: torch.cat([cache, new.to(cache.device)], 1)[:, -7:])
    tokens = torch.randn(2, 14, 4)
    cache = traced(dynamic(tokens[:, :3].to(device.device), 1), tokens[:, 3:4].clone())
    with device.watch():
        for position in range(4, 14):
            cache = traced(dynamic(cache.detach(), 1), tokens[:, position : position + 1].clone())
        assert device.syncs == []
    assert torch.equal(cache.cpu(), tokens[:, -7:])


@on("npu", alone=True)
def test_a_delegate_writes_only_true_tokens_to_a_static_cache(device):
    def write(cache, positions, new):
        cache.index_copy_(1, positions.to(cache.device), new.to(cache.device))
        return cache.sum(1)

    log, theirs = stand_in("mindiesd"), torch.randn(2, 20, 4)
    traced, ours = Traced(write, target="mindie"), theirs.to(device.device)
    for start, end in [(3, 8), (8, 11), (11, 20)]:
        args = dynamic(torch.arange(start, end), 0), dynamic(torch.randn(2, end - start, 4), 1)
        torch.testing.assert_close(traced(ours, *args).cpu(), write(theirs, *args))
        assert torch.equal(ours.cpu(), theirs)
    assert len(log.builds) == traced.ledger.totals["builds"] == 1
