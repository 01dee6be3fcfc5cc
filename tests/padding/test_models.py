"""Whole forwards of tiny language models with random weights, whose past keys come in as tensors."""

import copy
import os

import pytest
import torch
import transformers

from accelshim.adapters.compat.transformers import CACHE
from accelshim.testing.stand_ins import stand_in
from tests.devices.remote import on
from tests.generate.models import prompt, tiny
from tests.padding.harness import Traced, dynamic


def stepper(model, place="cpu"):
    """Token ids, the mask and positions stay on the host, and are moved inside the trace."""

    def step(ids, mask, positions, past, seen):
        cache = transformers.DynamicCache(config=model.config)
        for layer, (keys, values) in zip(cache.layers, past, strict=False):
            layer.keys, layer.values, layer.is_initialized = keys, values, True
            layer.dtype, layer.device, layer.cumulative_length = keys.dtype, keys.device, seen.shape[1]
        given = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        logits = model(**{name: x.to(place) for name, x in given.items()}, **{CACHE: cache}, logits_to_keep=1)
        return logits.logits, [(layer.keys, layer.values) for layer in cache.layers]

    return step


def decode(step, lengths, count, each=lambda: None):
    """The logits after a prompt, and after each of `count` more tokens."""
    inputs, past, found = prompt(*lengths), [], []
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    for token in range(count + 1):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :].clone(memory_format=torch.contiguous_format)
        seen = torch.empty(1, mask.shape[1] - ids.shape[1])  # its length is the number of past tokens
        past = [tuple(dynamic(x.detach(), 2) for x in pair) for pair in past]
        with torch.no_grad():
            logits, past = step(dynamic(ids, 1), dynamic(mask, 1), dynamic(positions, 1), past, dynamic(seen, 1))
        found.append(logits.cpu())
        ids, mask = torch.full((len(lengths), 1), 2 + token), torch.cat([mask, mask.new_ones(len(lengths), 1)], 1)
        each()
    return torch.stack(found)


def assert_close(ours, theirs):
    assert (ours - theirs).norm() / theirs.norm() < 1e-5


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
def test_a_prompt_and_its_decode_steps_take_one_bucket_each(kind):
    step = stepper(tiny(kind, attn_implementation="eager" if kind == "gemma2" else "sdpa"))
    traced = Traced(step, poisoned=True, exact=())
    for lengths, count in [((11, 9), 8), ((16, 10), 2)]:
        assert_close(decode(traced, lengths, count), decode(step, lengths, count))
    assert traced.buckets == len(traced.runners) == 2


@on("neuron", alone=True)
def test_ten_lengths_cost_the_neuron_stand_in_one_build_and_no_new_shape(device, tmp_path):
    os.environ["TORCH_NEURONX_NEFF_CACHE_DIR"] = str(tmp_path)
    log, twin = stand_in("torch_neuronx"), tiny("llama")
    traced = Traced(stepper(copy.deepcopy(twin).to(device.device), device.device), target="neuron")
    shapes, syncs = [], []

    def count():
        shapes.append(len(device.new_shapes))
        syncs.append(len(device.syncs))

    with device.watch():
        assert_close(decode(traced, (11, 9), 10, count), decode(stepper(twin), (11, 9), 10))
        assert shapes[1] == shapes[-1]
        assert syncs[-1] - syncs[1] == 9  # only the logits: the keys stay where they are
        assert_close(decode(traced, (7, 14), 3), decode(stepper(twin), (7, 14), 3))
        assert device.new_shapes[shapes[1] :] == []
    assert len(log.builds) == traced.ledger.totals["builds"] == 2  # the prompt's and the step's
