"""Assigns memory to every buffer of a program's plans, and writes them out as bytes.

A plan is cut into stages: runs of native steps, and single ops that torch runs. What lives within one native stage
goes in the arena. Inputs, outputs and whatever crosses a stage's edge are torch tensors, numbered as slots.
Whatever depends on the program's symbols is stored as an expression, once however often it is used.
"""

from __future__ import annotations

import array
import collections
import dataclasses
import itertools
import json
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from accelshim.compiler.program import Sym
from accelshim.compiler.program.polynomial import Polynomial, terms_of
from accelshim.compiler.targets.native.building.arena import lay_out
from accelshim.compiler.targets.native.declarations import SIZES
from accelshim.compiler.targets.native.ir.steps import Address, NativeStep, Plan, Step, TorchStep
from accelshim.compiler.targets.native.ir.views import Buffer, Role
from accelshim.compiler.targets.native.library.templates import Instance

ARENA = -1
# Two slots hold no tensor, but the plan's constants and the numbers that are worked out from a call's sizes.
LITERALS, NUMBERS = 0, 1
FIRST_INPUT = 2  # the outputs follow the inputs

_STRUCT_CODES = {torch.float32: "f", torch.float64: "d", torch.bool: "?", torch.uint8: "B", torch.int8: "b"}
_STRUCT_CODES |= {torch.int16: "h", torch.int32: "i", torch.int64: "q"}


@dataclasses.dataclass
class Binary:
    """`header` is JSON, and refers to `blobs` by number."""

    header: dict[str, Any] = dataclasses.field(default_factory=dict)
    blobs: list[bytes] = dataclasses.field(default_factory=list)

    def add(self, blob: bytes) -> int:
        self.blobs.append(blob)
        return len(self.blobs) - 1

    def to_bytes(self) -> bytes:
        parts = [json.dumps(self.header).encode(), *self.blobs]
        return b"".join(struct.pack("<Q", len(part)) + part for part in parts)

    @classmethod
    def from_bytes(cls, data: bytes) -> Binary:
        parts, start = [], 0
        while start < len(data):
            (length,) = struct.unpack_from("<Q", data, start)
            parts.append(data[start + 8 : start + 8 + length])
            start += 8 + length
        return cls(json.loads(parts[0]), parts[1:])


class _Numbers:
    """What is worked out from a call's sizes: `expressions`, which `struct` packs by `layout` into words."""

    def __init__(self) -> None:
        self.expressions: list[str] = []
        self.layout = "="
        self._words: dict[tuple[str, tuple[Any, ...]], int] = {}

    def word(self, *numbers: Any, dtype: torch.dtype = torch.int64) -> int:
        """The number of the word at which these start."""
        if (key := (_STRUCT_CODES[dtype], numbers)) not in self._words:
            self._words[key] = struct.calcsize(self.layout) // 8
            self.layout += key[0] * len(numbers) + "x" * (-len(numbers) * dtype.itemsize % 8)
            truncates = key[0] not in "fd?"
            self.expressions += (f"int({x})" if truncates and isinstance(x, Sym) else _text(x) for x in numbers)
        return self._words[key]


def _text(number: Any) -> str:
    return f"float('{number}')" if isinstance(number, float) else str(number)


def encode(plans: Sequence[Plan], conditions: Sequence[str], instruction_set: str) -> Binary:
    """No plan runs unless all `conditions` hold. A binary has no machine code: it names the kernels that it calls."""
    binary = Binary({"instruction_set": instruction_set, "conditions": list(conditions)})
    binary.header["instructions"] = sorted({name for plan in plans for name in plan.instructions})
    binary.header["plans"] = [_plan(plan, binary) for plan in plans]
    return binary


def _plan(plan: Plan, binary: Binary) -> dict[str, Any]:
    stages: list[list[Step]] = []
    for native, steps in itertools.groupby(plan.steps, lambda step: isinstance(step, NativeStep)):
        run = list(steps)
        stages += [run] if native else [[step] for step in run]
    spans = _spans([[buffer for step in stage for buffer in step.buffers] for stage in stages])
    copies = [copy.step.writes[0] for copy in plan.copies]
    locations = {buffer: (slot, 0) for slot, buffer in enumerate(plan.inputs + plan.outputs + copies, FIRST_INPUT)}
    entries: list[dict[str, Any]] = [{"allocate": [], "free": []} for _ in stages]
    literals, numbers = bytearray(), _Numbers()
    slots = FIRST_INPUT + len(locations)
    for buffer, (first, last) in spans.items():
        if buffer.role is Role.LITERAL and isinstance(buffer.values, tuple):
            locations[buffer] = (NUMBERS, 8 * numbers.word(*buffer.values, dtype=buffer.dtype))
        elif buffer.role is Role.LITERAL:
            locations[buffer] = (LITERALS, len(literals))
            literals += buffer.values.tobytes() + bytes(-buffer.values.nbytes % 8)
        elif buffer not in locations and (first < last or isinstance(stages[first][0], TorchStep)):
            locations[buffer] = (slots, 0)
            if buffer.role is Role.SCRATCH:
                dtype = str(buffer.dtype).removeprefix("torch.")
                entries[first]["allocate"].append([slots, dtype, numbers.word(buffer.numel)])
            entries[last]["free"].append(slots)
            slots += 1

    for entry, stage in zip(entries, stages, strict=True):
        if isinstance(call := stage[0], TorchStep):
            operands = [
                [locations[view.buffer][0], [*map(str, view.shape)], [*map(str, view.strides)], str(view.offset)]
                for view in call.operands
            ]
            results = [locations[buffer][0] for buffer in call.results]
            entry.update(op=call.index, operands=operands, results=results, fallback=call.fallback, label=call.label)
            entry.update(in_integers=call.in_integers)
        else:
            natives = [step for step in stage if isinstance(step, NativeStep)]
            entry.update(_native_stage(natives, locations, slots, numbers, binary))
    fusions = (name for step in plan.steps if isinstance(step, NativeStep) for name in step.fusions)
    written = {buffer for step in plan.steps for buffer in step.writes}
    return {
        "written": [index for index, buffer in enumerate(plan.inputs) if buffer in written],
        "copies": [
            [locations[buffer][0], locations[source][0], buffer.numel, key, is_needed]
            for buffer, (_, source, key, is_needed) in zip(copies, plan.copies, strict=True)
        ],
        "copying": _native_stage([copy.step for copy in plan.copies], locations, slots, numbers, binary)
        if copies
        else None,
        "conditions": list(plan.conditions),
        "slots": slots,
        "stages": entries,
        "literals": binary.add(bytes(literals)),
        "numbers": numbers.expressions,
        "layout": numbers.layout,
        "fusions": collections.Counter(fusions),
        "arithmetic": [*map(str, plan.arithmetic)],
        "notes": list(plan.notes),
    }


def _spans(uses: Sequence[Sequence[Buffer]]) -> dict[Buffer, tuple[int, int]]:
    """For each buffer, the first and last of these lists that it is in; ordered by the first."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for index, buffers in enumerate(uses):
        for buffer in buffers:
            spans[buffer] = (spans[buffer][0] if buffer in spans else index, index)
    return spans


def _native_stage(
    steps: list[NativeStep],
    slots: Mapping[Buffer, tuple[int, int]],
    first_number: int,
    numbers: _Numbers,
    binary: Binary,
) -> dict[str, Any]:
    """`as_run` is given the slots' addresses, and from `first_number` on, the words of `numbers`."""
    uses: list[list[Buffer]] = []
    for step in steps:  # the buffers of two steps that run side by side all live at once
        own = [buffer for buffer in step.buffers if buffer not in slots]
        uses.append(uses.pop() + own if step.beside else own)
    offsets, arena = lay_out(_spans(uses))
    words, relocations = array.array("q"), array.array("q")
    table, instances = [], []
    for step in steps:
        table.append([step.kernel, len(words), step.beside, step.label, str(step.flops)])
        for word in step.args.words:
            if type(word) is Address:
                slot, start = slots.get(word.buffer) or (ARENA, offsets[word.buffer])
                relocations.extend((len(words), slot))
                word = start + word.byte
            if type(word) is Polynomial:
                constant = dict(terms_of(word)).get((), 0)
                relocations.extend((len(words), first_number + numbers.word(word - constant)))
                word = constant
            elif type(word) is Sym:  # in a field that is a double
                relocations.extend((len(words), first_number + numbers.word(word, dtype=torch.float64)))
                word = 0
            elif type(word) is Instance:
                instances.append([len(words), word.library, word.name])
                word = 0
            words.append(word)
    words.extend([0] * max(SIZES.values()))  # so that a struct whose unused tail is left out still fits
    blobs = {"words": binary.add(words.tobytes()), "relocations": binary.add(relocations.tobytes())}
    return {"steps": table, "instances": instances, "arena": numbers.word(arena), **blobs}
