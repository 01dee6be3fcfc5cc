"""torch's own OpInfo samples as lowered cases."""

import random
import warnings

import hypothesis
import torch
from torch.utils import _pytree as pytree

from tests.lowering.harness import lowered

# The import freezes torch's backend flags and loads a hypothesis profile, and other tests need both as they were.
with warnings.catch_warnings(), getattr(torch.backends, "__allow_nonbracketed_mutation")():
    from torch.testing._internal.common_methods_invocations import op_db
hypothesis.settings.load_profile("seeded")

OP_INFOS = {info.full_name: info for info in op_db}


def samples(name, dtype, most=None):
    """All of an op's samples, or `most` of them chosen by its name."""
    info = OP_INFOS[name]
    if not info.supports_dtype(dtype, "cpu"):
        return []
    torch.manual_seed(0)
    found = list(enumerate(info.sample_inputs("cpu", dtype, set_seed=False)))
    return found if most is None else random.Random(f"{name} {dtype}").sample(found, min(most, len(found)))


def lowered_sample(name, dtype, number, sample):
    leaves, layout = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = pytree.tree_unflatten([given.get(*pair) for pair in enumerate(leaves)], layout)
        return OP_INFOS[name].op(first, *args, **kwargs)

    return lowered(function, *(leaves[place] for place in places), name=f"{name} {dtype} sample {number}")
