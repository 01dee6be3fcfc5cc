"""A decode step as one program, with no trace of the model's whole depth.

The *glue*, which is the model's code with each block's call left opaque, is traced once, and so is each kind of block.
Their programs are then joined for each set of sizes. A model whose blocks do more than turn one hidden state into the
next, and update their own layer of the cache, is traced whole instead.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from accelshim._torch_private import capture as private
from accelshim.adapters.compat import transformers as compat
from accelshim.adapters.generate.blocks import BLOCK_VARYING, BlockPass, layer_number
from accelshim.adapters.generate.cache.traced_layers import GlueCache, WriteSlots
from accelshim.adapters.generate.forward_pass import ForwardPass
from accelshim.base.errors import CompileError
from accelshim.base.ledger import LOG
from accelshim.compiler.backend import ForbiddenError
from accelshim.compiler.capture import dynamo
from accelshim.compiler.capture.guards import helpers
from accelshim.compiler.executor import Compiled
from accelshim.compiler.program import Op, Program, Value
from accelshim.compiler.program.join import Joint
from accelshim.compiler.targets.base import Target
from accelshim.dispatch import torch_state
from accelshim.dispatch.dispatcher import Call, Dispatcher, Match, once_while_unchanged
from accelshim.dispatch.model_state import ModelState
from accelshim.dispatch.traces import Trace

_OPAQUE_CALL = "accelshim.opaque_call.default"  # see `_torch_private/opaque_calls.py`
_ONE_TENSOR = (0, None, None, None, None)  # the result of a `BlockPass` that made no buffers and no state
_MOST_JOINS = 64


class Glue(ForwardPass):
    """A pass whose cache has one layer for each kind. `firsts` are the first layer of each; `kinds` has each layer's.

    Exported packages hold traces of it, so its arguments and its results can only be added to.
    """

    def __init__(self, whole: ForwardPass, firsts: tuple[int, ...], kinds: tuple[int, ...]) -> None:
        super().__init__(whole.model, tuple(whole.windows[index] for index in firsts))
        self.firsts, self.kinds, self.all_windows = firsts, kinds, whole.windows

    def arguments(self, of_whole: dict[str, Any]) -> dict[str, Any]:
        per_layer = [name for name in ("buffers", "states") if name in of_whole]
        return {**of_whole, **{name: [of_whole[name][index] for index in self.firsts] for name in per_layer}}

    def _cache(self, layers: list[Any], full: WriteSlots, sliding: WriteSlots) -> GlueCache:
        return GlueCache([layers[kind] for kind in self.kinds], full, sliding)


class JoinedBlock(BlockPass):
    """No Python runs between joined blocks, so a block's own hooks are traced, and guarded, with it."""

    def _call(self, args: Any, kwargs: Any) -> Any:
        return self.block(*args, **kwargs)


class _GlueDispatcher(Dispatcher):
    def _capture(self, call: Call, variables: dynamo.Variables) -> tuple[dynamo.Capture, Compiled]:
        settings = torch_state.settings("cpu")

        def check() -> None:
            if torch_state.settings("cpu") != settings:
                raise NotImplementedError("it calls a block under other settings of torch's")

        with private.opaque_calls(GradientCheckpointingLayer, GlueCache, compat.active_collector, check):
            return super()._capture(call, variables)


@dataclasses.dataclass
class _Site:
    """One call of a block in the glue. All the joins share it."""

    path: str
    locate: Callable[[Glue], torch.nn.Module]
    wrapper: JoinedBlock
    dispatcher: Dispatcher

    def block_of(self, glue: Glue) -> JoinedBlock:
        if (block := self.locate(glue)) is not self.wrapper.block:
            self.wrapper.block = block
        return self.wrapper


class _Join:
    """The joined program at one set of sizes. It takes the glue's inputs, the cache and the blocks' weights."""

    def __init__(self, joiner: Joiner, call: Call) -> None:
        whole, _, arguments = call
        assert isinstance(whole, ForwardPass)
        self._dispatcher, self._windows, self._layers = joiner.glue, whole.windows, _kinds_of_layer(whole, arguments)
        glue, held, compiler = Glue(whole, *self._layers), _cache_tensors(arguments), joiner.state.compiler
        self._trace, compiled, inputs = self._dispatcher.find(Call(glue, (), glue.arguments(arguments)))
        self._sizes_of, self._sizes, self._held = compiled.sizes, compiled.sizes(inputs), _Layouts(held)
        if compiled.binding.complex or not set(map(id, held)).isdisjoint(map(id, inputs)):
            raise CompileError("the code between its blocks reads the cache, or complex numbers")

        joint, program = Joint(), _program(compiled, self._sizes)
        own = [joint.builder.input(*item.value[1:], *item[1:]) for item in program.inputs]
        values = {id(part): joint.builder.input(part.dtype, part.shape, part.stride()) for part in held}
        blocks = _BlockInliner(joiner, joint, glue, arguments, values)
        outputs = joint.add(program, own, replace=blocks.replace)
        self._blocks = blocks.inlined
        with compiler.charged():
            joined = joint.builder.finish(outputs, joint.updates.items(), tuple(compiled.binding.sizes))
        binding = compiled.binding.with_more_arguments(len(joined.inputs) - len(own))
        self.compiled = compiler.adopt(binding, joined, {}, compiler.target(compiled.place)[1])
        joiner.state.traces.joined[self.compiled] = (self._trace, *(trace for _, trace, _ in self._blocks))

    def match(self, call: Call) -> Match | None:
        whole, _, arguments = call
        held, checker = _cache_tensors(arguments), self._trace.checker
        if whole.windows != self._windows or not self._held.fit(held):
            return None
        if self._trace.settings != torch_state.settings("cpu"):
            return None
        if (of_model := once_while_unchanged(self, self._check_model, whole)) is None:
            return None
        glue, own, weights = of_model
        if (of_arguments := checker.arguments(glue, (), glue.arguments(arguments))) is None:
            return None
        inputs = checker.inputs(of_arguments, own)
        if self._sizes_of(inputs) != self._sizes:
            return None
        return Match(self._trace, self.compiled, inputs + held + weights)

    def _check_model(self, whole: ForwardPass) -> tuple[Glue, list[Any], list[Any]] | None:
        glue, weights = Glue(whole, *self._layers), []
        if (own := self._dispatcher.check_model(self._trace, glue)) is None:
            return None
        for site, trace, number in self._blocks:
            wrapper = site.block_of(glue)
            if layer_number(wrapper.block) != number or (found := site.dispatcher.check_model(trace, wrapper)) is None:
                return None
            weights += found
        return glue, own, weights


class _Layouts:
    """Whether some tensors are laid out as the first ones were."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._expected = self._of(tensors)
        self._quick: Callable[..., bool] = lambda *tensors: False

    def fit(self, tensors: list[Tensor]) -> bool:
        if len(tensors) != len(self._expected):
            return False
        if self._quick(*tensors):  # torch's check also refuses tensors that were made in another inference mode
            return True
        if fits := self._of(tensors) == self._expected:
            self._quick = private.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        return fits

    @staticmethod
    def _of(tensors: list[Tensor]) -> list[Any]:
        return [(type(part), part.dtype, part.device, part.shape, part.stride()) for part in tensors]


@dataclasses.dataclass
class _BlockInliner:
    """Puts each block's program in the place of its opaque call. `held` has the cache's tensors, by their ids."""

    joiner: Joiner
    joint: Joint
    glue: Glue
    arguments: dict[str, Any]
    held: dict[int, Value]
    inlined: list[tuple[_Site, Trace, int]] = dataclasses.field(default_factory=list)  # each with its cache layer

    def replace(self, op: Op, operands: list[Value]) -> Sequence[Value] | None:
        if op.kind != "call" or op.attrs["op"] != _OPAQUE_CALL:
            return None
        zeros = {value: torch.zeros(value.shape, dtype=value.dtype, device="cpu") for value in operands}
        site, number, call = self._call(op, [zeros[value] for value in operands])
        trace, compiled, inputs = site.dispatcher.find(call)
        with self.joiner.state.compiler.charged():
            binding, weights = compiled.binding, site.dispatcher.check_model(trace, call.module)
            known = {**self.held, **{id(tensor): value for value, tensor in zeros.items()}}
            values = [known.get(id(part)) for part in inputs if isinstance(part, Tensor)]
            if trace.result != _ONE_TENSOR or binding.results != [["tensor", binding.arity]] or binding.complex:
                raise CompileError("a block returns more than a new hidden state")
            if weights is None or values.count(None) != len(weights) or not all(map(torch.is_tensor, weights)):
                raise CompileError("a block takes a number that varies")
            if any(values[index] in zeros for index in compiled.updated):
                raise CompileError("a block writes to its arguments")
            (output,) = self.joint.add(_program(compiled, compiled.sizes(inputs)), values, site.path)
        if output.value[1:] != op.results[0][1:]:
            raise CompileError("a block changes the shape or the dtype of the hidden state")
        self.inlined.append((site, trace, number))
        return [output.value]

    def _call(self, op: Op, operands: list[Tensor]) -> tuple[_Site, int, Call]:
        """The block that `op` calls, the number of its cache layer, and its call as a region."""
        (source, encoded, _), arguments, windows = op.attrs["args"], self.arguments, self.glue.all_windows
        *tensors, start, positions, ring_positions = operands
        args, kwargs = _decoded(json.loads(encoded), tensors)
        key = next((key for key, part in (*enumerate(args), *kwargs.items()) if part is GlueCache), None)
        block = _locator(source)(self.glue)
        number, taken = layer_number(block), [number for _, _, number in self.inlined]
        if key is None or number is None or number not in range(len(windows)) or number in taken:
            raise CompileError("a block has no cache layer of its own")
        window, ring = windows[number], arguments["ring"]
        capacity = arguments.get("capacity", arguments["mask"].shape[1])
        slots, size = (ring_positions, len(ring)) if window and ring is not None else (positions, capacity)
        args = tuple(None if part is GlueCache else part for part in args)
        kwargs = {name: None if part is GlueCache else part for name, part in kwargs.items()}
        state = arguments["states"][number] if "states" in arguments else None
        site = self.joiner.site(source, block, key, None if window is None else window > 0)
        given = (args, kwargs, arguments["buffers"][number], start, slots, size, capacity)
        return site, number, Call(site.block_of(self.glue), given, {} if state is None else {"state": state})


class Joiner:
    """Stands in for the dispatcher of a decode step, which it keeps for the models that cannot be joined."""

    def __init__(self, where: str, state: ModelState, varying: tuple[str, ...]) -> None:
        self.where, self.state = where, state
        self.glue, self._whole = _GlueDispatcher(where, state, varying), Dispatcher(where, state, varying)
        self._block_varying = BLOCK_VARYING if varying else ()
        self._sites: dict[tuple[Any, ...], _Site] = {}
        self._joins: tuple[_Join, ...] = ()  # the latest first

    def find(self, call: Call) -> Match:
        if (match := self._known(call) or self._whole.find_traced(call)) is not None:
            return match
        place = call.kwargs["start"].device
        if place.type == "cpu" and isinstance(self.state.compiler.target(place)[0], Target):
            try:
                with dynamo.tracing():
                    if self._known(call) is None:  # another thread may have joined it meanwhile
                        self._joins = (_Join(self, call), *self._joins[: _MOST_JOINS - 1])
            except ForbiddenError:
                raise
            except CompileError as error:
                LOG.debug("%s is traced whole, because %s", self.where, error)
        return self._known(call) or self._whole.find(call)

    def site(self, source: str, block: torch.nn.Module, key: int | str, is_sliding: bool | None) -> _Site:
        if (name := (source, key, is_sliding)) not in self._sites:
            path = ".".join(re.findall(r"_modules\['(\w+)'\]", source)[1:])
            dispatcher = Dispatcher(f"{self.where}, {path}", self.state, self._block_varying)
            self._sites[name] = _Site(path, _locator(source), JoinedBlock(block, key, is_sliding), dispatcher)
        return self._sites[name]

    def _known(self, call: Call) -> Match | None:
        for join in (joins := self._joins):
            if (match := join.match(call)) is not None:
                if join is not joins[0]:
                    self._joins = (join, *(other for other in joins if other is not join))
                return match
        return None


def _kinds_of_layer(whole: ForwardPass, arguments: dict[str, Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The arguments of `Glue`. Layers are of one kind if they have the same window and the same shapes."""
    firsts: dict[Any, int] = {}
    kinds = []
    for index, window in enumerate(whole.windows):
        parts = [*(arguments["buffers"][index] or ()), *(("states" in arguments and arguments["states"][index]) or ())]
        key = window, *(None if part is None else (part.shape, part.dtype) for part in parts)
        firsts.setdefault(key, index)
        kinds.append(list(firsts).index(key))
    return tuple(firsts.values()), tuple(kinds)


def _program(compiled: Compiled, sizes: tuple[int, ...]) -> Program:
    assert compiled.program is not None
    return compiled.program.specialize(sizes)


def _cache_tensors(arguments: dict[str, Any]) -> list[Tensor]:
    layers = (*arguments["buffers"], *arguments.get("states", ()))
    return [part for layer in layers if layer is not None for part in layer if part is not None]


@functools.lru_cache(maxsize=1024)
def _locator(source: str) -> Callable[[Glue], torch.nn.Module]:
    """From Dynamo's expression for a block."""
    return eval(f"""lambda module: {source.replace("L['module']", "module")}""", dict(helpers()))


def _decoded(encoded: list[Any], tensors: Sequence[Tensor]) -> Any:
    """The arguments of an opaque call, with the class `GlueCache` in the cache's place."""
    kind, contents = encoded
    if kind == "dict":
        return {name: _decoded(part, tensors) for name, part in contents.items()}
    if kind in ("tuple", "list"):
        return (tuple if kind == "tuple" else list)(_decoded(part, tensors) for part in contents)
    return tensors[contents] if kind == "tensor" else GlueCache if kind == "holder" else contents
