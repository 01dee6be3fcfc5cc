"""Runs a symbolic program through the binaries of its buckets."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import torch

from accelshim.base.errors import AccelError
from accelshim.compiler.build_queue import BuildQueue
from accelshim.compiler.capture.binding import Binding
from accelshim.compiler.executor import Compiled, Loaded
from accelshim.compiler.padding.buckets import Bucket, Buckets, batch_symbols
from accelshim.compiler.padding.padder import NotProvenError
from accelshim.compiler.padding.rewrite import Padded, pad_program
from accelshim.compiler.padding.tensors import widened, zeros
from accelshim.compiler.program import Program, Sym
from accelshim.compiler.program.expression import evaluate
from accelshim.compiler.targets.base import Context

_MOST_SIZES = 64


class Adopter(Protocol):
    """The part of `Compiler` that makes a bucket's program runnable."""

    def adopt(self, binding: Binding, program: Program, fusions: dict[str, int], context: Context) -> Compiled: ...


@dataclasses.dataclass(eq=False)
class _Entry:
    padded: Padded
    compiled: Compiled
    loaded: Loaded | None = None


class PaddedLoader:
    """A `Loader` whose results are views of padded tensors. Passed back as arguments, those are not copied.

    `exact` names the symbols that are not padded; by default, those that size the first dimension of an input.
    """

    def __init__(
        self,
        compiler: Adopter,
        binding: Binding,
        program: Program,
        context: Context,
        exact: Collection[str] | None = None,
    ) -> None:
        self.binding, self.program, self.context = binding, program, context
        self._compiler = compiler
        self._buckets = Buckets(program, batch_symbols(program) if exact is None else exact)
        self._entries: dict[tuple[int, ...], list[_Entry]] = {}  # by capacities; they differ in their facts
        self._lock = threading.RLock()
        self._output_sizes = {size for value, _ in program.outputs for size in value.shape if isinstance(size, Sym)}
        for kind, *parts in binding.results:
            if kind == "view" and parts[0] >= binding.arity:
                value, strides = program.outputs[parts[0] - binding.arity]
                if self._buckets.varies((*value.shape, *strides)):
                    raise NotProvenError("padding would move the elements of a result of which a view is returned")

    def load(self, sizes: tuple[int, ...], where: str, args: Sequence[Any] | None = None) -> Loaded:
        """Raises NotProvenError. A delegate compiles with one call's `args`, and without them with zeros."""
        scope = dict(zip(self.program.symbols, sizes, strict=True))
        try:
            entry = self._entry(scope)
            numbers = [
                torch.tensor([evaluate(expr, scope) for expr in exprs], dtype=dtype, device="cpu")
                for dtype, exprs in entry.padded.numbers.items()
            ]
        except AccelError:
            raise
        except Exception as error:  # such as a number too large for the device's integers
            raise NotProvenError(f"it could not be padded: {type(error).__name__}: {error}") from error
        binding, place, padded = self.binding, self.context.place, entry.padded
        reshaped = [(position, padded.program.inputs[position]) for position in padded.reshaped]
        values = {size: evaluate(size.expr, scope) for size in self._output_sizes}
        shapes = [tuple(values.get(size, size) for size in value.shape) for value, _ in self.program.outputs]

        def inputs(args: Sequence[Any]) -> list[torch.Tensor]:
            tensors = list(binding.inputs(args))
            for position, like in reshaped:
                tensors[position] = widened(tensors[position], like, place)
            return [*tensors, *(each.to(place, copy=True) for each in numbers)]

        with self._lock:
            if entry.loaded is None:
                examples = zeros(padded.program, place) if args is None else inputs(args)
                entry.loaded = entry.compiled.loaded(examples, where)
        built = entry.loaded

        def run(args: Sequence[Any]) -> Sequence[torch.Tensor]:
            pairs = zip(built.run(inputs(args)), shapes, strict=True)
            return binding.restore([x if x.shape == shape else x.as_strided(shape, x.stride()) for x, shape in pairs])

        return Loaded(run, built.flops, built.fallbacks)

    def stand_in(self, sizes: tuple[int, ...]) -> Loaded | None:
        return None  # running on torch meanwhile would cost a build for each op

    def tune(self, sizes: tuple[int, ...], where: str) -> None:
        pass

    def buckets(self) -> list[Compiled]:
        """Those that have been loaded."""
        with self._lock:
            return [entry.compiled for entries in self._entries.values() for entry in entries if entry.loaded]

    def _entry(self, scope: dict[str, int]) -> _Entry:
        capacities = self._buckets.capacities(scope)
        with self._lock:
            entries = self._entries.setdefault(capacities, [])
            for entry in entries:
                if all(evaluate(expr, scope) == value for expr, value in entry.padded.facts.items()):
                    return entry
            bucket = Bucket(self._buckets, scope, capacities)
            padded = pad_program(self.program, bucket, self.context.device)
            self.context.dump("padded.txt", padded.program.text)
            binding = Binding(len(padded.program.inputs), {}, [], [], [])
            entries.append(_Entry(padded, self._compiler.adopt(binding, padded.program, {}, self.context)))
            return entries[-1]


class CompiledWithArguments(Compiled):
    """Hands its loader the call's arguments too, so that a delegate compiles with the real weights, not with a copy."""

    def loaded(self, args: Sequence[Any], where: str, queue: BuildQueue | None = None) -> Loaded:
        sizes = self.sizes(args)
        loader: Any = self.loader
        with self._lock:
            if (loaded := self._loaded.get(sizes)) is None:
                loaded = self._loaded[sizes] = loader.load(sizes, where, args)
                if len(self._loaded) > _MOST_SIZES:
                    del self._loaded[next(iter(self._loaded))]
        return loaded
