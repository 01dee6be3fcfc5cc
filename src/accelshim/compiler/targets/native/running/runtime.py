"""Runs a binary: hands tensors' addresses to `as_run`, and calls torch between native stages."""

from __future__ import annotations

import array
import collections
import ctypes
import functools
import math
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from accelshim.compiler import arithmetic
from accelshim.compiler.program import Op, Program
from accelshim.compiler.targets import torch_ops
from accelshim.compiler.targets.base import Arithmetic, Executable
from accelshim.compiler.targets.native import platforms
from accelshim.compiler.targets.native.building.binary import LITERALS, Binary
from accelshim.compiler.targets.native.building.libraries import open_library
from accelshim.compiler.targets.native.declarations import CONSTANTS, SIZES, pack
from accelshim.compiler.targets.native.ops.support import has_kernel
from accelshim.compiler.targets.native.running import profiling

_CPU = torch.device("cpu")
_data_ptr = torch.Tensor.data_ptr

# By `as_status`. The types are those that eager raises.
_ERRORS: dict[str, tuple[type[Exception], str]] = {
    "AS_NO_MEMORY": (MemoryError, "Not enough memory for a compiled region's scratch space. Try a smaller input."),
    "AS_OUT_OF_BOUNDS": (IndexError, "index out of range: an index is out of bounds for a tensor in a compiled region"),
    "AS_DIVISION_BY_ZERO": (RuntimeError, "ZeroDivisionError: an integer is divided by zero in a compiled region"),
    "AS_UNKNOWN_FORMAT": (RuntimeError, "A kernel was given a weight in a format that it does not know."),
}


def _address(words: array.array[int]) -> int:
    return words.buffer_info()[0]


@functools.cache
def _symbol(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(library[name], ctypes.c_void_p).value or 0


@functools.cache
def _entry_points(kernels: ctypes.CDLL, kernel: str) -> tuple[int, int]:
    workspace = f"as_{kernel}_workspace"
    return _symbol(kernels, f"as_{kernel}"), _symbol(kernels, workspace) if hasattr(kernels, workspace) else 0


class _NativeStage:
    def __init__(
        self, entry: Mapping[str, Any], binary: Binary, kernels: ctypes.CDLL, loops: Mapping[str, int]
    ) -> None:
        self._steps = entry["steps"]
        words, relocations = (array.array("q", binary.blobs[entry[name]]) for name in ("words", "relocations"))
        for word, name in entry["bodies"]:
            words[word] = loops[name]
        table = array.array("q")
        for kernel, first_word, *_ in self._steps:
            run, workspace = _entry_points(kernels, kernel)
            table.extend(pack("as_plan_step", run=run, workspace=workspace, first_word=first_word).words)
        fields = {"steps": _address(table), "words": _address(words), "relocations": _address(relocations)}
        fields.update(step_count=len(self._steps), word_count=len(words), arena_bytes=entry["arena"])
        fields.update(relocation_count=len(relocations) // SIZES["as_relocation"])
        plan = array.array("q", pack("as_plan", **fields).words)
        self._memory = (plan, table, words, relocations)  # what the address below points into
        self._plan = _address(plan)
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
        self._as_run = signature(_symbol(kernels, "as_run"))

    def __call__(self, tensors: list[Any], addresses: array.array[int]) -> None:
        profile = profiling.ACTIVE.get()
        seconds = (ctypes.c_double * len(self._steps))() if profile else None
        if status := self._as_run(self._plan, _address(addresses), platforms.team_size(), seconds):
            error, message = next(entry for name, entry in _ERRORS.items() if CONSTANTS[name] == status)
            raise error(message)
        if profile and seconds:
            timed = zip(self._steps, seconds, strict=True)
            profile.add(profiling.StepTime(label, spent, flops) for (_, _, label, flops), spent in timed)


class _TorchStage:
    def __init__(self, entry: Mapping[str, Any], op: Op) -> None:
        self._op = op
        self._kernel = torch_ops.kernel(op, _CPU, in_place=op.kind == "call")
        self._operands, self._results, self._label = entry["operands"], entry["results"], entry["label"]

    def __call__(self, tensors: list[Any], addresses: array.array[int]) -> None:
        start = time.perf_counter()
        operands = [_view(tensors[slot], *layout) for slot, *layout in self._operands]
        with torch.no_grad(), torch.autocast("cpu", enabled=False):  # the program has its casts written out
            results = self._kernel(*operands)
        results = map(torch.permute, results, self._op.attrs["orders"]) if self._op.kind == "call" else (results,)
        for slot, result in zip(self._results, results, strict=False):  # the rest are the operands that it mutated
            tensors[slot] = dense = result.contiguous()
            addresses[slot] = dense.data_ptr()
        if profile := profiling.ACTIVE.get():
            profile.add([profiling.StepTime(self._label, time.perf_counter() - start, 0)])


def _view(tensor: torch.Tensor, shape: list[int], strides: list[int], offset: int) -> torch.Tensor:
    if 0 in shape:
        return tensor.new_empty(shape)
    if offset == 0 and list(tensor.shape) == shape:
        pairs = zip(shape, strides, tensor.stride(), strict=True)
        if all(size == 1 or ours == theirs for size, ours, theirs in pairs):
            return tensor
    # torch reads a memory format from the strides of dimensions of size 1 too.
    filled, inner = list(strides), 1
    for dim in reversed(range(len(shape))):
        filled[dim] = strides[dim] if shape[dim] > 1 else inner
        inner = max(inner, filled[dim] * shape[dim])
    return tensor.detach().as_strided(shape, filled, int(tensor.storage_offset()) + offset)


def load(binary: Binary, program: Program, kernels: ctypes.CDLL) -> Executable:
    header = binary.header
    libraries = {number: open_library(binary.blobs[number]) for number in set(header["loops"].values())}
    loops = {name: _symbol(libraries[number], name) for name, number in header["loops"].items()}
    stages: list[tuple[Callable[[list[Any], array.array[int]], None], list[Any], list[int]]] = []
    library_kernels: collections.Counter[str] = collections.Counter()
    fallbacks = []
    on_torch: collections.Counter[str] = collections.Counter()
    for entry in header["stages"]:
        allocations = [(slot, getattr(torch, dtype), numel) for slot, dtype, numel in entry["allocate"]]
        if "op" not in entry:
            stages.append((_NativeStage(entry, binary, kernels, loops), allocations, entry["free"]))
            continue
        op = program.ops[entry["op"]]
        stages.append((_TorchStage(entry, op), allocations, entry["free"]))
        if entry["fallback"]:
            types = ", ".join(sorted({str(value.dtype) for value in op.operands + op.results}))
            fallbacks.append((op.origin, f"the native target has no {op.kind} for {types}"))
        elif op.kind != "call":
            library_kernels[op.kind] += 1
        if op.kind != "call":
            on_torch["torch_faster" if has_kernel(op) else "torch_only"] += arithmetic.of_op(op)

    literals = array.array("q", binary.blobs[header["literals"]])
    layouts = [(value.shape, strides, value.dtype) for value, strides in program.outputs]
    spare = [None] * (header["slots"] - (LITERALS + 1) - len(program.inputs) - len(layouts))
    zeros = [0] * len(spare)
    sizes = [math.prod(shape) * dtype.itemsize for shape, _, dtype in layouts]
    large = [number for number, size in enumerate(sizes) if size >= platforms.LARGE_BYTES]

    def run(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        outputs = [torch.empty_strided(shape, strides, dtype=dtype, device=_CPU) for shape, strides, dtype in layouts]
        for number in large:
            platforms.prefer_huge_pages(outputs[number])
        tensors: list[Any] = [None, *inputs, *outputs, *spare]
        addresses = array.array("Q", [_address(literals), *map(_data_ptr, inputs), *map(_data_ptr, outputs), *zeros])
        for stage, allocations, freed in stages:
            for slot, dtype, numel in allocations:
                tensors[slot] = torch.empty(numel, dtype=dtype, device=_CPU)
                addresses[slot] = tensors[slot].data_ptr()
            stage(tensors, addresses)
            for slot in freed:
                tensors[slot] = None
        return outputs

    weakref.finalize(run, kernels.as_release)  # the scratch memory may have grown for this program alone
    split = Arithmetic(arithmetic.of_built(program) - on_torch.total(), **on_torch)
    return Executable(run, dict(library_kernels), fallbacks, header.get("fusions", {}), split)
