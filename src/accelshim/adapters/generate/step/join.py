"""One symbolic program from the glue's and the blocks', and the checks and the inputs that a call of it needs."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from accelshim.adapters.generate.step.groups import Arguments, Group, has_room, numbers
from accelshim.adapters.generate.step.opaque import is_block
from accelshim.adapters.generate.step.sites import CacheLayers, NewTensor, Site, block_result, getter, own_layer
from accelshim.base.errors import CompileError
from accelshim.base.unchanged import once_while_unchanged
from accelshim.compiler.capture.binding import Binding
from accelshim.compiler.executor import Compiled
from accelshim.compiler.program import Op, Output, Program, Sym, Value
from accelshim.compiler.program.join import Joint, substituted
from accelshim.compiler.program.sizes import dense_strides, inverse_permutation
from accelshim.dispatch.dispatcher import Call, Match


class _Block(NamedTuple):
    site: Site
    number: int  # of its cache layer
    group: Group
    member: int  # its place in the group
    operands: dict[int, int]  # for each argument of its graph that the glue computes, which operand of the call it is
    new: list[NewTensor]


class Join:
    """`program` serves all the sizes that the guards of its traces allow, and `binding` is that program's.

    Its arguments are the glue's; then the sizes and the cache tensors of each group; then each block's weights. Its
    results are the glue's, and then the new tensors for the cache.
    """

    compiled: Compiled  # of `program`, which the caller makes

    def __init__(self, site: Callable[[str], Site], model: Any, glue: Match, held: CacheLayers) -> None:
        self._glue, self._place = _program(glue.compiled), glue.compiled.place
        self._sizes_of, self._groups = glue.compiled.sizes, dict[Any, Group]()
        self._scope = scope = self._glue_sizes(glue)
        calls = [op for op in self._glue.ops if is_block(op)]
        self._blocks = [self._find_block(op, site(op.attrs["args"][1]), model, held) for op in calls]
        if not calls or len({block.number for block in self._blocks}) < len(calls):
            raise CompileError("its blocks do not each have a cache layer of their own")
        self.traces = (glue.trace, *(group.trace for group in self._groups.values()))

        self._joint = Joint()
        self._own_sizes: list[tuple[int, int, str]] = []  # a group, which of its fetched values, and its symbol
        self._shared: set[int] = set()  # the cache tensors that the glue reads too, and so are arguments already
        self._equal: dict[Any, Any] = {}  # sizes of results as the glue has them, and as their blocks do
        self._results: list[Output] = []
        own = [self._joint.builder.input(*item.value[1:], *item[1:]) for item in self._glue.inputs]
        self._declare_cache(model, held, dict(zip(map(id, _tensors(glue.inputs)), own, strict=True)), calls)
        blocks = iter(self._blocks)
        self._first_result = len(glue.compiled.binding.results)
        outputs = self._joint.add(self._glue, own, replace=lambda op, given: self._inline(op, given, blocks))
        symbols = (*scope, *(symbol for _, _, symbol in self._own_sizes))
        self.program = self._joint.builder.finish([*outputs, *self._results], self._joint.updates.items(), symbols)
        self.binding = self._binding(glue.compiled.binding, len(self.program.inputs) - len(own), len(outputs))
        extra = range(self._first_result, len(self.binding.results))
        self.trace = dataclasses.replace(glue.trace, result=(glue.trace.result, [None] * extra.start + list(extra)))
        del self._joint, self._programs, self._cache_values

    def inputs(self, model: Any, glue: Match, held: CacheLayers) -> tuple[list[Any], list[list[Any]]] | None:
        """The program's arguments, and what each group has fetched; None if a guard of a block fails."""
        if (weights := once_while_unchanged(self, lambda model: self._weights(model, held.cache), model)) is None:
            return None
        scope, groups = self._glue_sizes(glue), self._groups.values()
        fetched: list[Any] = [group.fetch(model, held, scope) for group in groups]
        if None in fetched:
            return None
        sizes = {symbol: fetched[group][index] for group, index, symbol in self._own_sizes}
        if self._equal and numbers(list(self._equal), scope) != numbers(list(self._equal.values()), scope | sizes):
            return None
        columns = [values[index] for group, values in zip(groups, fetched, strict=True) for index in group.of_cache]
        tensors = list(itertools.chain.from_iterable(columns))
        if self._shared:
            tensors = [tensor for index, tensor in enumerate(tensors) if index not in self._shared]
        return [*glue.inputs, *sizes.values(), *tensors, *weights], fetched

    def assign(self, held: CacheLayers, fetched: list[list[Any]], results: Sequence[Any]) -> None:
        for group, values in zip(self._groups.values(), fetched, strict=True):
            group.assign(held, values, results)

    def _weights(self, model: Any, cache: Any) -> list[Any] | None:
        weights = []
        for site, number, group, *_ in self._blocks:
            block = site.block(model)
            if own_layer(block, cache) != number or (found := site.dispatcher.check_model(group.trace, block)) is None:
                return None
            weights += found
        return weights

    def _glue_sizes(self, glue: Match) -> dict[str, Any]:
        return dict(zip(self._glue.symbols, self._sizes_of(glue.inputs), strict=True))

    def _find_block(self, op: Op, site: Site, model: Any, held: CacheLayers) -> _Block:
        block, arguments = site.block(model), Arguments(op, self._place)
        number = own_layer(block, held.cache)
        (kind, row), ((args, kwargs), stand_ins) = held.locate(number), arguments.at(self._scope)
        if not has_room(held.kinds[kind], args, kwargs):
            raise CompileError("a block is given another number of tokens than the model is")
        call = site.call(block, number, args, kwargs, held.cache, held.kinds[kind])
        match = site.dispatcher.find(call)
        _check_flags(arguments.flags, model, match, call)
        new, labels = block_result(match, call)
        if repr(labels) != op.attrs["args"][3]:
            raise CompileError("a block no longer returns what it did when the code around it was traced")
        if (key := (match.trace, kind, arguments.key)) not in self._groups:
            self._groups[key] = Group(site, number, arguments, match, held)
        group, ids = self._groups[key], list(map(id, stand_ins))
        operands = {at: ids.index(id(match.inputs[at])) for at in group.positions if id(match.inputs[at]) in ids}
        _check_inputs(match, group, operands)
        group.rows.append(row)
        return _Block(site, number, group, len(group.rows) - 1, operands, new)

    def _declare_cache(self, model: Any, held: CacheLayers, of_glue: dict[int, Value], calls: list[Op]) -> None:
        """Give each group's program the joined program's symbols, and make inputs of its cache tensors."""
        self._programs: dict[Group, tuple[Program, dict[str, Any]]] = {}
        self._cache_values: dict[tuple[Group, int], list[Value]] = {}
        count = itertools.count()
        for order, group in enumerate(self._groups.values()):
            op, first = next(pair for pair in zip(calls, self._blocks, strict=True) if pair[1].group is group)
            items = dict(zip(_tensor_positions(group.compiled), _program(group.compiled).inputs, strict=True))
            names = self._symbols(order, group, [(items[at].value, op.operands[i]) for at, i in first.operands.items()])
            self._programs[group] = substituted(_program(group.compiled), names), names
            if (fetched := group.fetch(model, held, self._scope)) is None:
                raise CompileError("what a block reads changes by itself")
            for index in group.of_cache:
                item, values = substituted(items[at := group.positions[index]], names), []
                for tensor, position in zip(fetched[index], count, strict=False):
                    self._shared.update([position] * (id(tensor) in of_glue))
                    values.append(of_glue.get(id(tensor)) or self._joint.builder.input(*item.value[1:], *item[1:]))
                self._cache_values[group, at] = values
        in_cache = {value for key, value in of_glue.items() if any(key in layers.columns for layers in held.kinds)}
        later = self._glue.ops[self._glue.ops.index(calls[0]) :]
        read = {value.id for op in later for value in op.operands} | {item.value.id for item in self._glue.outputs}
        if self._glue.updates or any(value.id in read for value in in_cache):  # both number their inputs alike
            raise CompileError("the code between its blocks writes to a tensor, or reads one that the blocks change")

    def _symbols(self, order: int, group: Group, operands: list[tuple[Value, Value]]) -> dict[str, Any]:
        """A size of a tensor that the glue computes is the glue's own. Any other gets a new symbol."""
        names = {
            own.expr: given
            for value, operand in operands
            for own, given in zip(value.shape, operand.shape, strict=True)
            if isinstance(own, Sym) and own.expr.isidentifier()
        }
        for symbol, at in zip(_program(group.compiled).symbols, group.compiled.binding.sizes.values(), strict=True):
            if symbol not in names:
                names[symbol] = Sym(f"s{len(self._scope) + len(self._own_sizes)}")
                self._own_sizes.append((order, group.positions.index(at), names[symbol].expr))
        return names

    def _inline(self, op: Op, given: list[Value], blocks: Any) -> Sequence[Value] | None:
        if not is_block(op):
            return None
        site, _, group, member, operands, new = next(blocks)
        program, names = self._programs[group]
        values = {at: given[index] for at, index in operands.items()}
        values |= {group.positions[i]: self._cache_values[group, group.positions[i]][member] for i in group.of_cache}
        outputs = self._joint.add(program, list(map(values.get, _tensor_positions(group.compiled))), site.path)
        for output, places in group.outputs.items():
            places.append(self._first_result + len(self._results))
            self._results.append(outputs[output])
        results = []
        for tensor, expected in zip(new, op.results, strict=True):
            shape = substituted(tensor.shape, names)
            if (tensor.dtype, len(shape)) != (expected.dtype, len(expected.shape)):
                raise CompileError("a block no longer returns what it did when the code around it was traced")
            self._equal.update(pair for pair in zip(expected.shape, shape, strict=True) if pair[0] != pair[1])
            results.append(self._viewed(outputs[tensor.output], tensor, group, expected.shape))
        return results

    def _viewed(self, output: Output, tensor: NewTensor, group: Group, shape: Sequence[Any]) -> Value:
        """A block may return its output with the dimensions split, merged or in another order."""
        builder = self._joint.builder
        if tensor.strides is None:
            return builder.reshape(output.value, shape)
        # Their order is the same at all sizes. At large ones no dimension is 1 by chance.
        program = _program(group.compiled)
        large = dict.fromkeys(program.symbols, 1 << 12)
        base, sizes, strides = (
            program.outputs[tensor.output],
            numbers(tensor.shape, large),
            numbers(tensor.strides, large),
        )
        inner, outer = (_memory_order(each) for each in (numbers(base.strides, large), strides))
        is_dense = all(n == 1 or a == b for n, a, b in zip(sizes, strides, dense_strides(sizes, outer), strict=True))
        if not is_dense or math.prod(sizes) != math.prod(numbers(base.value.shape, large)):
            raise CompileError("a block returns a part of a tensor")
        in_order = builder.reshape(builder.permute(output.value, inner), [shape[dim] for dim in outer])
        return builder.permute(in_order, inverse_permutation(outer))

    def _binding(self, of_glue: Binding, tensors: int, outputs: int) -> Binding:
        binding = of_glue.with_more_arguments(len(self._own_sizes) + tensors)
        sizes = {f"_{at}": at for at in range(of_glue.arity, of_glue.arity + len(self._own_sizes))}
        results = [["tensor", binding.arity + outputs + index] for index in range(len(self._results))]
        return dataclasses.replace(binding, sizes=binding.sizes | sizes, results=binding.results + results)


def _check_flags(flags: list[Any], model: Any, match: Match, call: Call) -> None:
    """A block is traced outside the glue, without the flags that are set there. Its trace must fit with them too."""
    if flags:
        with contextlib.ExitStack() as stack:
            for source, name, value in flags:
                state = vars(getter(source)(model))
                stack.callback(*((state.__setitem__, name, state[name]) if name in state else (state.pop, name)))
                state[name] = value
            checker = match.trace.checker
            holds = checker.arguments(*call) is not None and checker.model(call.module, (), {}) is not None
        if not holds:
            raise CompileError(f"a block reads {' or '.join(flag[1] for flag in flags)}, which the code around it sets")


def _check_inputs(match: Match, group: Group, operands: dict[int, int]) -> None:
    sizes, tensors = set(match.compiled.binding.sizes.values()), _tensor_positions(match.compiled)
    if set(group.positions) != {*operands, *sizes, *(group.positions[index] for index in group.of_cache)}:
        raise CompileError("a block takes a number that varies")
    if any(tensors[index] in operands for index in match.compiled.updated):
        raise CompileError("a block writes to its arguments")


def _program(compiled: Compiled) -> Program:
    assert compiled.program is not None
    return compiled.program


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]


def _tensor_positions(compiled: Compiled) -> list[int]:
    """Where each input of the program lies among its graph's arguments."""
    return [at for at in range(compiled.binding.arity) if at not in compiled.binding.sizes.values()]


def _memory_order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])
