"""Assigns memory to every buffer of a plan, and writes the plan out as bytes.

A plan is cut into stages: runs of native steps, and single ops that torch runs. What lives within one native stage
goes in the arena. Inputs, outputs and whatever crosses a stage's edge are torch tensors, numbered as slots.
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

from accelshim.compiler.targets.native.building.libraries import loop_name
from accelshim.compiler.targets.native.declarations import SIZES
from accelshim.compiler.targets.native.ir.steps import Address, Body, NativeStep, Plan, Step, TorchStep
from accelshim.compiler.targets.native.ir.views import Buffer, Role

ARENA = -1
LITERALS = 0  # the slot that holds no tensor but the plan's constants; the inputs follow it, and then the outputs

_ALIGNMENT = 64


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


def loop_functions(plan: Plan) -> dict[str, Body]:
    """Each generated function that the plan calls, by name."""
    words = (word for step in plan.steps if isinstance(step, NativeStep) for word in step.args.words)
    return {loop_name(body.source): body for body in dict.fromkeys(word for word in words if type(word) is Body)}


def encode(plan: Plan, kernels: str, loops: Mapping[str, bytes]) -> Binary:
    """`kernels` is the kernel library's cache key. The loops' libraries are small, and are embedded."""
    stages: list[list[Step]] = []
    for native, steps in itertools.groupby(plan.steps, lambda step: isinstance(step, NativeStep)):
        run = list(steps)
        stages += [run] if native else [[step] for step in run]
    spans = _spans([[buffer for step in stage for buffer in step.buffers] for stage in stages])
    locations = {buffer: (slot, 0) for slot, buffer in enumerate(plan.inputs + plan.outputs, LITERALS + 1)}
    entries: list[dict[str, Any]] = [{"allocate": [], "free": []} for _ in stages]
    literals = bytearray()
    slots = 1 + len(locations)
    for buffer, (first, last) in spans.items():
        if buffer.role is Role.LITERAL:
            locations[buffer] = (LITERALS, len(literals))
            literals += buffer.values.tobytes() + bytes(-buffer.values.nbytes % 8)
        elif buffer not in locations and (first < last or isinstance(stages[first][0], TorchStep)):
            locations[buffer] = (slots, 0)
            if buffer.role is Role.SCRATCH:
                entries[first]["allocate"].append([slots, str(buffer.dtype).removeprefix("torch."), buffer.numel])
            entries[last]["free"].append(slots)
            slots += 1

    binary = Binary()
    for entry, stage in zip(entries, stages, strict=True):
        if isinstance(call := stage[0], TorchStep):
            operands = [[locations[view.buffer][0], view.shape, view.strides, view.offset] for view in call.operands]
            results = [locations[buffer][0] for buffer in call.results]
            entry.update(op=call.index, operands=operands, results=results, fallback=call.fallback, label=call.label)
        else:
            entry.update(_native_stage([step for step in stage if isinstance(step, NativeStep)], locations, binary))
    numbers = {library: binary.add(library) for library in dict.fromkeys(loops.values())}
    binary.header.update(kernels=kernels, slots=slots, stages=entries, literals=binary.add(bytes(literals)))
    binary.header.update(loops={name: numbers[library] for name, library in loops.items()})
    fusions = (name for step in plan.steps if isinstance(step, NativeStep) for name in step.fusions)
    binary.header.update(fusions=collections.Counter(fusions), instructions=sorted(plan.instructions))
    return binary


def _spans(uses: Sequence[Sequence[Buffer]]) -> dict[Buffer, tuple[int, int]]:
    """For each buffer, the first and last of these lists that it is in; ordered by the first."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for index, buffers in enumerate(uses):
        for buffer in buffers:
            spans[buffer] = (spans[buffer][0] if buffer in spans else index, index)
    return spans


def _arena(spans: Mapping[Buffer, tuple[int, int]]) -> tuple[dict[Buffer, tuple[int, int]], int]:
    """The largest buffers choose first, each the lowest offset that is free for as long as it lives."""
    sizes = {buffer: -(-buffer.numel * buffer.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for buffer in spans}
    taken: dict[int, list[tuple[int, int]]] = {}  # by step
    locations, total = {}, 0
    for buffer in sorted(spans, key=lambda buffer: -sizes[buffer]):
        steps = range(spans[buffer][0], spans[buffer][1] + 1)
        start = 0
        for begin, end in sorted({block for step in steps for block in taken.get(step, ())}):
            if begin >= start + sizes[buffer]:
                break
            start = max(start, end)
        for step in steps:
            taken.setdefault(step, []).append((start, start + sizes[buffer]))
        locations[buffer] = (ARENA, start)
        total = max(total, start + sizes[buffer])
    return locations, total


def _native_stage(steps: list[NativeStep], slots: Mapping[Buffer, tuple[int, int]], binary: Binary) -> dict[str, Any]:
    arena, arena_bytes = _arena(_spans([[buffer for buffer in step.buffers if buffer not in slots] for step in steps]))
    words, relocations = array.array("q"), array.array("q")
    table, bodies = [], []
    for step in steps:
        table.append([step.kernel, len(words), step.label, step.flops])
        for word in step.args.words:
            if isinstance(word, Address):
                slot, start = arena.get(word.buffer) or slots[word.buffer]
                relocations.extend((len(words), slot))
                word = start + word.byte
            elif isinstance(word, Body):
                bodies.append([len(words), loop_name(word.source)])
                word = 0
            words.append(word)
    words.extend([0] * max(SIZES.values()))  # so that a struct whose unused tail is left out still fits
    blobs = {"words": binary.add(words.tobytes()), "relocations": binary.add(relocations.tobytes())}
    return {"steps": table, "bodies": bodies, "arena": arena_bytes, **blobs}
