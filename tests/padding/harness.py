"""Runs a function three ways: eager, as a symbolic program at its true sizes, and padded with poison."""

import torch

from accelshim.base.ledger import Ledger
from accelshim.base.options import Options
from accelshim.compiler.backend import Compiler, place_of
from accelshim.compiler.capture.binding import example_values
from accelshim.compiler.padding.buckets import Bucket, Buckets
from accelshim.compiler.padding.rewrite import pad_program
from accelshim.compiler.program.expression import evaluate
from accelshim.compiler.targets.torch_plan import Plan
from accelshim.devices import Device

CPU = torch.device("cpu")


def poison(shape, dtype):
    if dtype.is_floating_point:
        return torch.full(shape, torch.nan, dtype=dtype)
    if dtype is torch.bool:
        return torch.rand(shape) < 0.5
    limits = torch.iinfo(dtype)
    return torch.tensor([0, -1, limits.min, limits.max], dtype=dtype)[torch.randint(4, shape)]


class Poisoned:
    """The pass alone: NaN or wild integers lie in the padding of each input."""

    def __init__(self, program, exact=(), device=None):
        self.program, self.buckets, self.seen = program, Buckets(program, exact), []
        self.device = device or Device("cpu", float64=True, int64=True)

    def __call__(self, sizes, inputs):
        scope = dict(zip(self.program.symbols, sizes, strict=True))
        padded, plan = self._bucket(scope)
        inputs = list(inputs)
        for position in padded.reshaped:
            true, value = inputs[position], padded.program.inputs[position].value
            inputs[position] = poison(value.shape, value.dtype)
            inputs[position][tuple(map(slice, true.shape))] = true
        inputs += [torch.tensor([evaluate(e, scope) for e in es], dtype=dtype) for dtype, es in padded.numbers.items()]
        shapes = [output.value.shape for output in self.program.specialize(sizes).outputs]
        return [x[tuple(map(slice, shape))] for x, shape in zip(plan.run(inputs), shapes, strict=True)]

    def _bucket(self, scope):
        capacities = self.buckets.capacities(scope)
        for known, padded, plan in self.seen:
            if known == capacities and all(evaluate(expr, scope) == value for expr, value in padded.facts.items()):
                return padded, plan
        padded = pad_program(self.program, Bucket(self.buckets, scope, capacities), self.device)
        self.seen.append((capacities, padded, Plan(padded.program, CPU)))
        return self.seen[-1][1:]


class Traced:
    """`function` under torch.compile, with the dimensions marked by `dynamic` as symbols.

    It runs through `adopt_padded`, or with `poisoned` through the pass alone.
    """

    def __init__(self, function, *, poisoned=False, exact=None, **options):
        self.ledger, self.runners = Ledger(), []
        self.compiler = Compiler(Options.parse({"target": "torch", "strict": True, **options}), self.ledger)
        self.poisoned, self.exact = poisoned, exact
        torch.compiler.reset()
        self.function = torch.compile(function, backend=self._backend, fullgraph=True, dynamic=False)

    def __call__(self, *args, **kwargs):
        with torch.no_grad():
            return self.function(*args, **kwargs)

    @property
    def buckets(self):
        return sum(len(each.seen if self.poisoned else each.loader.buckets()) for each in self.runners)

    def _backend(self, graph, inputs):
        _, context = self.compiler.target(place_of(example_values(graph)))
        lowered = self.compiler.compile(graph, inputs, "graph", for_padding=True)
        binding, program = lowered.binding, lowered.program
        if self.poisoned:
            self.runners.append(run := Poisoned(program, self.exact or ()))
            return lambda *args: binding.assemble(args, run(lowered.sizes(args), binding.inputs(args)))
        self.runners.append(compiled := self.compiler.adopt_padded(binding, program, context, self.exact))
        return lambda *args: compiled.run(compiled.loaded(args, "graph"), args)


def dynamic(tensor, *dims):
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
    return tensor
