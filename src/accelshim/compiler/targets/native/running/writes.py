"""Seeing every write to a weight, be it through `.data`, numpy, DLPack, the storage or `load_state_dict`.

torch can mark a tensor's memory as copy-on-write. Whatever then asks for a pointer to write through removes the mark.
Someone who got such a pointer earlier does not ask again, so memory that anyone else refers to is never marked.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch

from accelshim._torch_private import memory as private
from accelshim.compiler.targets.native import platforms

is_unwritten = private.is_copy_on_write  # since `watch`
stop_watching = private.unmark

_foreign = weakref.WeakSet[torch.UntypedStorage]()  # numpy's memory, another process's and the like
# By each weight's storage, the mapped memory that it has left. Another thread's call may still be reading that.
_left = weakref.WeakKeyDictionary[torch.UntypedStorage, Any]()


def watch(weight: torch.Tensor) -> bool:
    """Returns whether `is_unwritten` can be trusted from now on."""
    storage = weight.untyped_storage()
    if not private.CAN_READ_MARKED or storage in _foreign or not private.is_sole_holder(weight):
        return False
    if private.mark_copy_on_write(weight):
        return True
    # Only torch's own memory can be marked, so a weight that `from_pretrained` has left in its file moves out of it.
    if not platforms.is_mapped_checkpoint(start := private.read_address(weight)):
        _foreign.add(storage)
        return False
    _left[storage] = private.move_to_own_memory(storage)
    platforms.page_out(start, weight.nbytes)
    return private.mark_copy_on_write(weight)
