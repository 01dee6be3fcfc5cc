"""Who refers to a tensor's memory, and whether anyone has asked to write to it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from accelshim._torch_private import lazy

NAMES = {
    "use_count": "torch._C:_storage_Use_Count",
    "is_cow": "torch._C:_is_cow_tensor",
    "lazy_clone": "torch:_lazy_clone",
}
__getattr__ = lazy(globals(), NAMES)

# `data_ptr` asks to write. Without `const_data_ptr`, which came with torch 2.13, each read would look like a write.
CAN_READ_MARKED = hasattr(torch.Tensor, "const_data_ptr")
read_address = getattr(torch.Tensor, "const_data_ptr", torch.Tensor.data_ptr)
is_copy_on_write = __getattr__("is_cow")


def own_their_memory(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether each is the only tensor on its storage, and that is not numpy's, a file's or another process's."""
    use_count = __getattr__("use_count")
    # One of the two references is the Python object of the storage.
    return all(use_count(each._cdata) == 2 and each.resizable() for each in map(torch.Tensor.untyped_storage, tensors))


def is_sole_holder(tensor: torch.Tensor) -> bool:
    """Whether no other tensor, array or DLPack capsule refers to it or to its storage."""
    return tensor._use_count() == 1 and __getattr__("use_count")(tensor.untyped_storage()._cdata) == 2  # type: ignore[attr-defined]


def mark_copy_on_write(tensor: torch.Tensor) -> bool:
    """Returns whether torch could. The clone dies at once, so the first write copies nothing."""
    try:
        __getattr__("lazy_clone")(tensor.detach())
    except RuntimeError:  # the memory is not from torch's allocator
        return False
    # torch fails an internal assertion at the first write after a marked storage was resized, as offloading does.
    storage = tensor.untyped_storage()
    vars(storage)["resize_"] = functools.partial(_resize, weakref.ref(storage))
    return True


def unmark(storage: torch.UntypedStorage) -> None:
    if vars(storage).pop("resize_", None):
        storage.data_ptr()


def _resize(reference: Callable[[], Any], size: int) -> torch.UntypedStorage:
    unmark(storage := reference())
    return storage.resize_(size)


def move_to_own_memory(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Every tensor on the storage moves with it. Returns a storage of the memory that it had."""
    other = storage.clone()
    storage._swap_data_ptr_(other)  # type: ignore[attr-defined]
    return other
