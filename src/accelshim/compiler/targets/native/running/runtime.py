"""Runs a binary: hands tensors' addresses to `as_run`, and calls torch between native stages."""

from __future__ import annotations

import array
import collections
import ctypes
import functools
import struct
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from accelshim._torch_private import aten
from accelshim._torch_private.memory import read_address
from accelshim.compiler.program import Op, Program, expression
from accelshim.compiler.targets import torch_ops
from accelshim.compiler.targets.base import AnySize, Arithmetic, Executable
from accelshim.compiler.targets.native import platforms
from accelshim.compiler.targets.native.building.binary import FIRST_INPUT, Binary
from accelshim.compiler.targets.native.declarations import CONSTANTS, SIZES, pack
from accelshim.compiler.targets.native.library.systems import InstructionSet
from accelshim.compiler.targets.native.running import libraries, profiling
from accelshim.compiler.targets.native.running.copies import Copies, Wanted

_CPU = torch.device("cpu")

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


class _Sizes(NamedTuple):
    """One set of sizes, and what follows from it for one plan."""

    symbols: tuple[str, ...]
    sizes: tuple[int, ...]
    numbers: array.array[int]
    layouts: tuple[tuple[tuple[int, ...], tuple[int, ...], bool], ...]  # the outputs' kinds: shape, strides, is large
    kernels: dict[_TorchStage, Any]  # made when they first run

    def evaluate(self, expr: object) -> Any:
        return expression.evaluate(str(expr), dict(zip(self.symbols, self.sizes, strict=True)))


class _NativeStage:
    def __init__(
        self, entry: Mapping[str, Any], binary: Binary, kernels: ctypes.CDLL, open_library: Callable[[str], ctypes.CDLL]
    ) -> None:
        self._steps, self._arena = entry["steps"], entry["arena"]
        words, relocations = (array.array("q", binary.blobs[entry[name]]) for name in ("words", "relocations"))
        for word, library, name in entry["instances"]:
            words[word] = _symbol(open_library(library), name)
        table = array.array("q")
        for kernel, first_word, beside, *_ in self._steps:
            run, workspace = _entry_points(kernels, kernel)
            step = pack("as_plan_step", run=run, workspace=workspace, first_word=first_word, beside=beside)
            table.extend(step.words)
        fields = {"steps": _address(table), "words": _address(words), "relocations": _address(relocations)}
        fields.update(step_count=len(self._steps), word_count=len(words))
        fields.update(relocation_count=len(relocations) // SIZES["as_relocation"])
        plan = array.array("q", pack("as_plan", **fields).words)
        self._memory = (plan, table, words, relocations)  # what the address below points into
        self._plan = _address(plan)
        number, pointer = ctypes.c_int64, ctypes.c_void_p
        signature = ctypes.CFUNCTYPE(number, pointer, pointer, number, number, pointer)
        self._as_run = signature(_symbol(kernels, "as_run"))
        self._as_rehearse = signature(_symbol(kernels, "as_rehearse"))

    def __call__(self, tensors: list[Any], addresses: array.array[int], at: _Sizes) -> None:
        profile = profiling.ACTIVE.get()
        if profile and profile.instead:
            given = self._plan, _address(addresses), at.numbers[self._arena]
            run, rehearse = (functools.partial(function, *given) for function in (self._as_run, self._as_rehearse))
            return profile.instead(profiling.NativeCall((self, at.sizes), [s[3] for s in self._steps], run, rehearse))
        seconds = (ctypes.c_double * len(self._steps))() if profile else None
        if status := self._as_run(
            self._plan, _address(addresses), at.numbers[self._arena], platforms.team_size(), seconds
        ):
            error, message = next(entry for name, entry in _ERRORS.items() if CONSTANTS[name] == status)
            raise error(message)
        if profile and seconds:
            timed = zip(self._steps, seconds, strict=True)
            profile.add(profiling.StepTime(label, spent, at.evaluate(flops)) for (*_, label, flops), spent in timed)


class _TorchStage:
    def __init__(self, entry: Mapping[str, Any], op: Op, symbols: tuple[str, ...]) -> None:
        self._op = op
        if op.kind == "call":
            torch_ops.kernel(op, _CPU)  # raises if its operator is not registered
        self._operands = expression.function(symbols, entry["operands"])
        self._results, self._label, self._in_integers = entry["results"], entry["label"], entry.get("in_integers")

    def __call__(self, tensors: list[Any], addresses: array.array[int], at: _Sizes) -> None:
        start = time.perf_counter()
        if self not in at.kernels:
            op = self._op.with_sizes(at.evaluate)
            kernel = aten.int_mm if self._in_integers else torch_ops.kernel(op, _CPU, in_place=op.kind == "call")
            at.kernels[self] = kernel, self._operands(*at.sizes)
        kernel, layouts = at.kernels[self]
        operands = [_view(tensors[slot], *layout) for slot, *layout in layouts]
        with torch.no_grad(), torch.autocast("cpu", enabled=False):  # the program has its casts written out
            results = kernel(*operands)
        results = map(torch.permute, results, self._op.attrs["orders"]) if self._op.kind == "call" else (results,)
        for slot, result in zip(self._results, results, strict=False):  # the rest are the operands that it mutated
            tensors[slot] = dense = result.contiguous()
            addresses[slot] = dense.data_ptr()
        if profile := profiling.ACTIVE.get():
            profile.add([profiling.StepTime(self._label, time.perf_counter() - start, 0)])


def _view(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> torch.Tensor:
    if 0 in shape:
        return tensor.new_empty(shape)
    if offset == 0 and tensor.shape == shape:
        pairs = zip(shape, strides, tensor.stride(), strict=True)
        if all(size == 1 or ours == theirs for size, ours, theirs in pairs):
            return tensor
    # torch reads a memory format from the strides of dimensions of size 1 too.
    filled, inner = list(strides), 1
    for dim in reversed(range(len(shape))):
        filled[dim] = strides[dim] if shape[dim] > 1 else inner
        inner = max(inner, filled[dim] * shape[dim])
    return tensor.detach().as_strided(shape, filled, int(tensor.storage_offset()) + offset)


class _Plan:
    """One of a binary's plans, loaded."""

    def __init__(self, case: int, binary: Binary, program: Program, instructions: InstructionSet) -> None:
        header, symbols = binary.header, program.symbols
        stored = header["plans"][case]
        kernels = libraries.open_kernels(instructions)
        open_library = functools.cache(lambda name: libraries.load(libraries.find(name, instructions)))
        self._stages: list[tuple[_NativeStage | _TorchStage, list[Any], list[int]]] = []
        self._library_kernels: collections.Counter[str] = collections.Counter()
        self._fallbacks = []
        for entry in stored["stages"]:
            allocations = [(slot, getattr(torch, dtype), numel) for slot, dtype, numel in entry["allocate"]]
            if "op" not in entry:
                self._stages.append((_NativeStage(entry, binary, kernels, open_library), allocations, entry["free"]))
                continue
            op = program.ops[entry["op"]]
            self._stages.append((_TorchStage(entry, op, symbols), allocations, entry["free"]))
            if entry["fallback"]:
                types = ", ".join(sorted({str(value.dtype) for value in op.operands + op.results}))
                self._fallbacks.append((op.origin, f"the native target has no {op.kind} for {types}"))
            elif op.kind != "call":
                self._library_kernels[op.kind] += 1

        kinds: dict[tuple[Any, ...], int] = {}  # many outputs have the same layout
        self._outputs = []
        for (_, dtype, shape), strides in program.outputs:
            is_large = " * ".join(f"({size})" for size in (*shape, dtype.itemsize)) + f" >= {platforms.LARGE_BYTES}"
            self._outputs.append((kinds.setdefault((shape, strides, is_large), len(kinds)), dtype))
        self._evaluate = expression.function(symbols, [stored["numbers"], list(kinds), stored["arithmetic"]])
        self._pack = struct.Struct(stored["layout"]).pack
        self._case, self._symbols, self._fusions = case, symbols, stored["fusions"]
        self._notes = [(program.ops[index].origin, note) for index, note in stored["notes"]]
        self._written, self._remarks = stored["written"], set[str]()
        self._copies = Copies([Wanted(*each) for each in stored["copies"]], self._remarks) if stored["copies"] else None
        self._copying = stored["copying"] and _NativeStage(stored["copying"], binary, kernels, open_library)
        self._literals = array.array("q", binary.blobs[stored["literals"]])
        self._spare = [0] * (stored["slots"] - FIRST_INPUT - len(program.inputs) - len(program.outputs))
        weakref.finalize(self, kernels.as_release)  # the scratch memory may have grown for this program alone

    def at(self, sizes: tuple[int, ...]) -> Executable:
        numbers, layouts, flops = self._evaluate(*sizes)
        at = _Sizes(self._symbols, sizes, array.array("Q", self._pack(*numbers)), layouts, {})
        run, split = functools.partial(self._run, at), Arithmetic(*flops)
        known = self._library_kernels, self._fallbacks, self._fusions
        return Executable(run, *known, split, self._notes, self._case, self._remarks)

    def _run(self, at: _Sizes, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        outputs = []
        for kind, dtype in self._outputs:
            shape, strides, is_large = at.layouts[kind]
            outputs.append(torch.empty_strided(shape, strides, dtype=dtype, device=_CPU))
            if is_large:
                platforms.prefer_huge_pages(outputs[-1])
        tensors: list[Any] = [None, None, *inputs, *outputs, *self._spare]
        own = _address(self._literals), _address(at.numbers)
        for index in self._written:  # torch must hear of a write: the memory may be shared until then, or watched
            inputs[index].data_ptr()
        addresses = array.array("Q", [*own, *map(read_address, inputs), *map(read_address, outputs), *self._spare])
        addresses += at.numbers
        if self._copies is not None:
            tensors[0] = self._copies.place(tensors, addresses, lambda: self._copying(tensors, addresses, at))
        for stage, allocations, freed in self._stages:
            for slot, dtype, numel in allocations:
                tensors[slot] = torch.empty(at.numbers[numel], dtype=dtype, device=_CPU)
                addresses[slot] = tensors[slot].data_ptr()
            stage(tensors, addresses, at)
            for slot in freed:
                tensors[slot] = None
        return outputs


def load(binary: Binary, program: Program, instructions: InstructionSet) -> AnySize:
    def joined(conditions: Sequence[str]) -> str:
        return " and ".join(conditions) or "True"

    cases = [joined(plan["conditions"]) for plan in binary.header["plans"]]
    check = expression.function(program.symbols, [joined(binary.header["conditions"]), cases])
    plans = [_Plan(case, binary, program, instructions) for case in range(len(cases))]

    def at(sizes: tuple[int, ...]) -> Executable | None:
        try:
            is_valid, holds = check(*sizes)
            return plans[holds.index(True)].at(sizes) if is_valid and True in holds else None
        except (ArithmeticError, struct.error):  # a division by a size that is 0, or a number too large for its type
            return None

    return at
