"""The emulated device's operators: check the call against the rules, then let the CPU's kernel do the work."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from accelshim._torch_private import devices as private
from accelshim._torch_private.aten import schema
from accelshim.devices.limits import TAKE_HOST_INDICES, is_arithmetic, is_random, op_name
from accelshim.testing.emulated.emulation import Emulation
from accelshim.testing.emulated.memory import CPU, as_device, as_host, on_cpu_kernel, point_at

aten = torch.ops.aten

# The host needs these results, or their sizes, before it can go on.
_DATA_DEPENDENT = frozenset(
    {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"}
    | {"_unique", "_unique2", "unique_dim", "unique_consecutive"}
)


def register(emulation: Emulation) -> list[torch.library.Library]:
    """Give the device its kernels. They last as long as the returned libraries do."""
    kernels: dict[Any, Callable[..., Any]] = {op: _Kernel(op, emulation) for op in _computing_ops()}
    for op in (aten.empty.memory_format, aten.empty_strided.default):
        kernels[op] = functools.partial(_allocate, emulation, op)
    views = (aten.as_strided, aten.view, aten.unfold, aten.view_as_real, aten.view_as_complex)
    sets = (aten.set_.source_Tensor, aten.set_.source_Storage, aten.set_.source_Storage_storage_offset)
    for op in (*(view.default for view in views), private.RESHAPE_ALIAS, *sets):
        kernels[op] = functools.partial(on_cpu_kernel, op)
    kernels[private.COPY_FROM] = functools.partial(_copy, emulation)
    # A non-blocking copy to the host would ask for pinned memory, which there is no allocator for.
    kernels[private.TO_COPY] = lambda x, non_blocking=False, **to: on_cpu_kernel(private.TO_COPY, x, **to)

    library, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for op, kernel in kernels.items():
        library.impl(op, kernel, "PrivateUse1")
    for key in ("Conjugate", "Negative"):  # resolving these flags is itself a copy, and would recurse
        library.impl("_copy_from", torch.library.fallthrough_kernel, key)
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # or `Module.to` makes new Parameters, and unties weights
        library.impl("_has_compatible_shallow_copy_type", _can_swap_data, key)
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return [library, everything]


def _computing_ops() -> Iterator[Any]:
    # These have no CPU kernel of their own, or a generic one that does not work on an unknown back end.
    yield from (aten.convolution.default, aten.native_group_norm.default, aten.native_layer_norm.default)
    for name in private.all_op_names():
        if name.startswith("aten::") and private.has_kernel(name, "CPU"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            if not op.is_view and not private.has_kernel(name, "CompositeImplicitAutograd"):
                yield op


def _can_swap_data(*tensors: torch.Tensor) -> bool:
    return all(tensor.layout is torch.strided and not tensor.is_meta for tensor in tensors)


def _is_device_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype is torch.bool and not index.is_cpu


def _check_dtype(emulation: Emulation, dtype: torch.dtype, op: Any) -> None:
    if dtype in (torch.float64, torch.complex128) and not emulation.record.float64:
        emulation.refuse("float64", op)
    elif dtype.is_complex and not emulation.record.complex:
        emulation.refuse("complex", op)


def _allocate(emulation: Emulation, op: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    host = op(*args, **{**kwargs, "device": CPU, "pin_memory": None})
    _check_dtype(emulation, host.dtype, op)
    return as_device(host, emulation.device)


def _copy(emulation: Emulation, source: Any, target: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    op = aten.copy_.default
    if isinstance(source, torch.Tensor) and not source.is_cpu:
        if target.is_cpu:
            emulation.sync("copy to the host", op)
        else:
            emulation.ran(op, ((source.shape, source.dtype), (target.shape, target.dtype)))
        _check_dtype(emulation, source.dtype, op)
        source = as_host(source)
    (target if target.is_cpu else as_host(target)).copy_(source)
    return target


class _Kernel:
    def __init__(self, op: Any, emulation: Emulation) -> None:
        self.op, self.emulation, self.name, self.schema = op, emulation, op_name(op), schema(op)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        strays: list[torch.Tensor] = []

        def down(item: Any) -> Any:
            if isinstance(item, torch.Tensor):
                if item.is_cpu:
                    strays.append(item)
                    return item
                pairs.append((item, as_host(item)))
                return pairs[-1][1]
            if isinstance(item, list | tuple):
                return [down(each) for each in item]
            return CPU if isinstance(item, torch.device) else item

        def up(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return type(item)(map(up, item))
            if not isinstance(item, torch.Tensor):
                return item
            for tensor, host in pairs:
                if host is item:
                    return tensor
            _check_dtype(self.emulation, item.dtype, self.op)
            return as_device(item, self.emulation.device)

        host_args, host_kwargs = down(args), {name: down(item) for name, item in kwargs.items()}
        self._check_placement(args, strays)
        self._check_rules(args, kwargs, [tensor for tensor, _ in pairs])
        for index in self._strict_tensor_slots:
            if index < len(args) and isinstance(args[index], int | float | complex):
                dtype = torch.result_type(pairs[0][1], args[index])
                host_args[index] = torch.tensor(args[index], dtype=dtype, device=CPU)
        if self._takes_generator and host_kwargs.get("generator") is None:
            host_kwargs["generator"] = self.emulation.generator

        result = self.op(*host_args, **host_kwargs)
        if self.schema.is_mutable:
            for tensor, host in pairs:  # `out=` and `resize_` may have moved the memory
                if tensor.shape != host.shape or tensor.data_ptr() != host.data_ptr():
                    point_at(tensor, host, self.emulation.device)
        if self.name != "resize":
            self.emulation.ran(self.op, tuple((host.shape, host.dtype) for _, host in pairs))
        return up(result)

    @functools.cached_property
    def _strict_tensor_slots(self) -> list[int]:
        """Tensor arguments that may arrive as Python numbers, and must be wrapped again for the CPU's kernel."""
        if private.takes_numbers_as_tensors(self.op.overloadpacket.__name__):
            return []
        return [index for index, formal in enumerate(self.schema.arguments) if str(formal.type) == "Tensor"]

    @functools.cached_property
    def _takes_generator(self) -> bool:
        return any(formal.name == "generator" and formal.kwarg_only for formal in self.schema.arguments)

    def _check_placement(self, args: tuple[Any, ...], on_host: list[torch.Tensor]) -> None:
        """As on CUDA: of the host's tensors, only 0-d ones and indices may join in."""
        indices = args[1] if self.name in TAKE_HOST_INDICES else ()
        for tensor in on_host:
            written = self.schema.is_mutable and tensor is args[0]
            if (tensor.dim() or written) and not any(tensor is index for index in indices):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {self.op} got {self.emulation.device} and cpu"
                )

    def _check_rules(self, args: tuple[Any, ...], kwargs: dict[str, Any], operands: list[torch.Tensor]) -> None:
        emulation, op = self.emulation, self.op
        dtypes = {tensor.dtype for tensor in operands}
        for dtype in dtypes:
            _check_dtype(emulation, dtype, op)
        if torch.int64 in dtypes and is_arithmetic(op) and not emulation.record.int64:
            emulation.refuse("int64", op)
        if is_random(op) and not emulation.record.rng:
            emulation.refuse("rng", op)
        if self.name in _DATA_DEPENDENT or (op is aten.repeat_interleave.Tensor and kwargs.get("output_size") is None):
            emulation.sync("value read" if self.name in ("_local_scalar_dense", "equal") else "size read", op)
        elif self.name in TAKE_HOST_INDICES and any(map(_is_device_mask, args[1])):
            emulation.sync("size read", op)
