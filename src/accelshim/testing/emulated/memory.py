"""Device tensors that point at CPU memory, and conversions to and from CPU tensors."""

from __future__ import annotations

import functools
from typing import Any

import torch

from accelshim._torch_private import devices as private

CPU = torch.device("cpu")


def on_cpu_kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the CPU's kernel on device tensors. Only for operators that touch metadata alone."""
    return op.redispatch(_cpu_keys(), *args, **kwargs)


@functools.cache
def _cpu_keys() -> Any:
    return private.DispatchKeySet(private.DispatchKey.CPU)


def as_device(host: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`host`'s memory, seen as the device's."""
    return _with_flags(point_at(private.empty_on_spare_backend((0,), host.dtype), host, device), host)


def as_host(tensor: torch.Tensor) -> torch.Tensor:
    """A device tensor's memory, seen as the CPU's."""
    host = torch.empty(0, dtype=tensor.dtype, device=CPU)
    storage = tensor.untyped_storage()
    memory = getattr(storage, "host", None)
    if memory is None:  # torch's own short-lived wrapper around a pointer, as when pickling
        memory = private.storage_from_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return _with_flags(host.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride()), tensor)


def point_at(tensor: torch.Tensor, host: torch.Tensor, device: torch.device) -> torch.Tensor:
    storage = _labelled(host.untyped_storage(), device)
    layout = (host.storage_offset(), host.shape, host.stride())
    return on_cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset, tensor, storage, *layout)


def _labelled(memory: torch.UntypedStorage, device: torch.device) -> torch.UntypedStorage:
    storage = private.storage_from_pointer(memory.data_ptr(), device, memory.nbytes())
    storage.host = memory  # on the storage, so that it lives as long as any view or Parameter of it
    return storage


def _with_flags(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    if like.is_conj():
        private.set_conj(tensor, True)
    if like.is_neg():
        private.set_neg(tensor, True)
    return tensor


def cover_raw_storage(device: torch.device) -> None:
    """Reroute the parts of torch that allocate a bare storage: a device written in Python has no allocator.

    They are `copy.deepcopy`, unpickling and, since it asks for float64, printing.
    """
    clone, text = torch.UntypedStorage.clone, private.tensor_text

    def clone_storage(storage: Any) -> Any:
        return _labelled(clone(storage.host), device) if storage.device.type == device.type else clone(storage)

    def to_cpu(storage: Any) -> Any:
        return clone(storage.host) if storage.device.type == device.type else cpu(storage)

    def restore(storage: Any, location: str) -> Any:
        return _labelled(storage, device) if location.partition(":")[0] == device.type else None

    def print_tensor(tensor: torch.Tensor, indent: int) -> str:
        return text(as_host(tensor) if tensor.device.type == device.type else tensor, indent)

    cpu = torch.UntypedStorage.cpu
    torch.UntypedStorage.clone = clone_storage  # type: ignore[method-assign]
    torch.UntypedStorage.cpu = to_cpu  # type: ignore[method-assign]
    torch.serialization.register_package(1, lambda storage: None, restore)
    setattr(private.printing, text.__name__, print_tensor)
