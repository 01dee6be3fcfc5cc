"""Builds StableHLO with XLA for the CPU, and passes tensors in and out of the result."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.extend.backend
import numpy as np
import torch
from jaxlib import xla_client

from accelshim.base.errors import AccelError, CompileError
from accelshim.compiler.program import Program, Value
from accelshim.compiler.program.sizes import inverse_permutation
from accelshim.compiler.targets.stablehlo.pieces import memory_order
from accelshim.devices.record import Device

_INT32 = np.iinfo(np.int32)


def numpy_dtype(dtype: torch.dtype) -> Any:
    return np.dtype(getattr(jax.numpy, str(dtype).removeprefix("torch.")))


@functools.cache
def _client() -> tuple[Any, Any]:
    client = jax.extend.backend.get_backend("cpu")
    return client, xla_client.DeviceList(tuple(client.local_devices()[:1]))


def build(module: str) -> bytes:
    client, devices = _client()
    options = xla_client.CompileOptions()
    options.env_option_overrides = [("xla_allow_excess_precision", False)]  # or XLA drops a cast to half and back
    try:
        return client.serialize_executable(client.compile_and_load(module, devices, options))
    except xla_client.XlaRuntimeError as error:
        raise CompileError(f"XLA could not build the program: {str(error)[:300]}") from error


class Loaded:
    """One executable, as a function from the inputs of `piece` to its outputs."""

    def __init__(self, binary: bytes, piece: Program, device: Device, place: torch.device) -> None:
        client, devices = _client()
        try:
            self._executable = client.deserialize_executable(binary, devices, None)
        except xla_client.XlaRuntimeError as error:
            raise CompileError(f"XLA could not load the program: {str(error)[:300]}") from error
        self._piece, self._device, self._place = piece, device, place
        self._devices = list(devices)
        self._sharding = jax.sharding.SingleDeviceSharding(self._devices[0])
        self._inputs = []
        for value, strides, _ in piece.inputs:
            order, dtype = memory_order(strides), numpy_dtype(device.narrowed(value.dtype))
            self._inputs.append((value, order, jax.core.ShapedArray([value.shape[dim] for dim in order], dtype)))
        self._outputs = [(value.dtype, inverse_permutation(memory_order(strides))) for value, strides in piece.outputs]

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        arguments = [self._prepared(tensor, *how) for tensor, how in zip(tensors, self._inputs, strict=True)]
        results = self._executable.execute_sharded(arguments).disassemble_into_single_device_arrays()
        *arrays, failed = jax.block_until_ready([array for (array,) in results])  # it reads the inputs in place
        if (number := int(failed)) >= 0:
            op = self._piece.ops[number]
            where = op.origin.at
            if op.kind.startswith("index"):
                raise IndexError(f"An index is out of range for a tensor of shape {list(op.operands[0].shape)}{where}.")
            raise RuntimeError(f"ZeroDivisionError: an integer is divided by zero{where}.")
        return [
            torch.from_dlpack(array).to(self._place).to(dtype).permute(order)
            for array, (dtype, order) in zip(arrays, self._outputs, strict=True)
        ]

    def _prepared(self, tensor: torch.Tensor, value: Value, order: list[int], kind: Any) -> Any:
        """The tensor in the device's dtypes and without gaps. XLA copies it only if it is not aligned to 64 bytes."""
        tensor = tensor.detach().cpu()
        if value.dtype.is_floating_point and value.dtype.itemsize < 4:  # NumPy itself lacks most of these
            array = tensor.view(torch.int16 if value.dtype.itemsize == 2 else torch.int8).numpy().view(kind.dtype)
        else:
            array = tensor.numpy()
        if value.dtype == torch.int64 and kind.dtype == np.int32 and array.size:
            for extreme in (array.min(), array.max()):
                if not _INT32.min <= extreme <= _INT32.max:
                    raise AccelError(
                        f"An int64 input of shape {list(value.shape)} holds {extreme}, which does not fit the int32 "
                        f"that {self._device.name} computes in. Keep such values on the host, or out of compiled code."
                    )
        with np.errstate(over="ignore"):
            array = np.asarray(array.transpose(order), kind.dtype, "C")
        return xla_client.batched_device_put(kind, self._sharding, [array], self._devices, enable_x64=True)
