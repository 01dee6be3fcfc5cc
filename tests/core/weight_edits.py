"""A seeded generator of writes to a model's weights, whose 8-bit copies `precision="int8"` keeps.

    python -m tests.core.weight_edits [--count 1000] [--seed 1]

A write's handle, such as a numpy view, is taken at some point and written through later. After each write the model
must give the bits of a twin that has new tensors with the same values, and so no earlier copy.
"""

import argparse
import ctypes
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from accelshim import enable_accel
from accelshim.compiler.targets.native.running import copies
from tests.core.twins import report

CONFIG = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}


def _load(model, name, assign):
    def write(new):
        model.load_state_dict({name: new}, strict=False, assign=assign)

    return write


def _through_array(array):
    return lambda new: np.copyto(array, new.numpy())


def _through_storage(weight):
    return lambda new: weight.untyped_storage().copy_(new.untyped_storage())


def _through_pointer(weight):
    return lambda new: ctypes.memmove(weight.data_ptr(), new.data_ptr(), new.nbytes)


def _onto_array(weight):
    weight.data = torch.from_numpy(array := weight.detach().numpy().copy())
    return _through_array(array)


def _shared(weight):
    address = weight.share_memory_().data_ptr()  # as another process holds it
    return lambda new: ctypes.memmove(address, new.data_ptr(), new.nbytes)


def _freed_and_filled(weight):
    def write(new):
        weight.untyped_storage().resize_(0).resize_(new.nbytes)  # as offloading does
        weight.copy_(new)

    weight.data = weight.data.clone()  # a mapped one cannot be resized
    return write


def _swapped(weight):
    def write(new):
        weight.data = new._lazy_clone()  # it looks unwritten

    return write


# Each takes the model, a weight's name and the weight. It gives a function that writes new values.
HANDLES = {
    "in place": lambda model, name, weight: weight.copy_,
    ".data": lambda model, name, weight: lambda new: weight.data.copy_(new),
    "an earlier .data": lambda model, name, weight: weight.data.copy_,
    "part of a view": lambda model, name, weight: lambda new, view=weight.T: view[1:9].copy_(new.T[1:9]),
    "new .data": lambda model, name, weight: lambda new: setattr(weight, "data", new),
    "a lazy clone": lambda model, name, weight: _swapped(weight),
    "out=": lambda model, name, weight: lambda new: torch.add(new, 0, out=weight.detach()),
    "foreach": lambda model, name, weight: lambda new: torch._foreach_copy_([weight.data], [new]),
    "numpy": lambda model, name, weight: lambda new: _through_array(weight.detach().numpy())(new),
    "an earlier numpy view": lambda model, name, weight: _through_array(weight.detach().numpy()),
    "an earlier DLPack view": lambda model, name, weight: torch.from_dlpack(weight.detach()).copy_,
    "numpy's own memory": lambda model, name, weight: _onto_array(weight),
    "shared memory": lambda model, name, weight: _shared(weight),
    "the storage": lambda model, name, weight: _through_storage(weight),
    "a resized storage": lambda model, name, weight: _freed_and_filled(weight),
    "a pointer": lambda model, name, weight: _through_pointer(weight),
    "an earlier state_dict": lambda model, name, weight: model.state_dict()[name].copy_,
    "load_state_dict": lambda model, name, weight: _load(model, name, assign=False),
    "load_state_dict with assign": lambda model, name, weight: _load(model, name, assign=True),
}


def outputs(model, decodes):
    """A `generate` reads copies in Q8_0. A long text without one reads the GEMM's, from its second call on."""
    if not decodes:
        return torch.cat([model(torch.arange(40)[None], use_cache=False).logits for _ in range(2)])
    settings = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.cat(model.generate(torch.arange(3, 8)[None], **settings).logits)


def has_copy(weight):
    return bool(copies._kept.get(weight.untyped_storage()))


def enabled(folder):
    """From a checkpoint, whose weights lie in a mapped file."""
    model = LlamaForCausalLM.from_pretrained(Path(folder, "model"))
    return enable_accel(model, strict=True, precision="int8", cache_dir=Path(folder, "cache"))


def check(model, twin, kind, decodes, rng):
    name = rng.choice([name for name, _ in model.named_parameters() if name.endswith("proj.weight")])
    outputs(model, decodes)
    assert has_copy(model.get_parameter(name)), "no copy was kept"
    write = HANDLES[kind](model, name, model.get_parameter(name))
    for _ in range(rng.randint(1, 2)):
        before = outputs(model, decodes)
        write(torch.randn(model.get_parameter(name).shape))
        after = outputs(model, decodes)
        twin.load_state_dict({key: value.clone() for key, value in model.named_parameters()}, assign=True)
        assert torch.equal(after, outputs(twin, decodes)), "stale"
        assert not torch.equal(before, after), "the edit proves nothing"
    model.get_parameter(name).data = model.get_parameter(name).data.clone()  # lets go of any foreign memory


@torch.no_grad()
def failures(count, seed):
    """Every kind of write has its turn, on both kinds of copy, before any has a second."""
    rng, found, cases = random.Random(seed), [], [(kind, decodes) for kind in HANDLES for decodes in (False, True)]
    torch.manual_seed(seed)
    with tempfile.TemporaryDirectory() as folder:
        config = LlamaConfig(**CONFIG, num_hidden_layers=2, eos_token_id=None)
        LlamaForCausalLM(config).save_pretrained(Path(folder, "model"))
        models, twin = [enabled(folder), enabled(folder)], enabled(folder)
        for kind, decodes in [case for _ in range(0, count, len(cases)) for case in rng.sample(cases, len(cases))][
            :count
        ]:
            try:
                check(models[decodes], twin, kind, decodes, rng)
            except AssertionError as error:
                found.append(f"{kind}, {'decoding' if decodes else 'a long text'}: {error}")
        assert all(report(model)["eager_calls"] == 0 < report(model)["compiled_calls"] for model in models)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    failed = failures(options.count, options.seed)
    print(*failed, f"{len(failed)} failures in {options.count} writes to weights", sep="\n")
    sys.exit(bool(failed))
