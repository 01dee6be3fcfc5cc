"""Who refers to a tensor's memory."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from accelshim._torch_private import lazy

NAMES = {"use_count": "torch._C:_storage_Use_Count"}
__getattr__ = lazy(globals(), NAMES)


def own_their_memory(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether each is the only tensor on its storage, and that is not numpy's, a file's or another process's."""
    use_count = __getattr__("use_count")
    # One of the two references is the Python object of the storage.
    return all(use_count(each._cdata) == 2 and each.resizable() for each in map(torch.Tensor.untyped_storage, tensors))
