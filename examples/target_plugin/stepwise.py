"""The smallest whole target. After `pip install examples/target_plugin`, pass target="stepwise".

Its "binary" is the program with the composite ops spelt out, and it runs one op at a time on torch. A target for a chip
would hand that program to the chip's compiler in `build`, and to its runtime in `load`.
"""

import torch

from accelshim.compiler.program import composites, serialize
from accelshim.compiler.targets.base import Executable, Target
from accelshim.compiler.targets.torch_ops import run_op


class StepwiseTarget(Target):
    name = "stepwise"

    def fingerprint(self, context):
        return "1"  # change it whenever `build` would give other bytes, as with a new compiler

    def build(self, program, context):
        return serialize.dumps(composites.expand(program)).encode()

    def load(self, binary, program, context):
        simple = serialize.loads(binary)

        def run(inputs):
            tensors = {item.value: tensor for item, tensor in zip(simple.inputs, inputs, strict=True)}
            for op in simple.ops:
                results = run_op(op, [tensors[x] for x in op.operands], context.place)
                tensors.update(zip(op.results, results, strict=True))
            outputs = [
                torch.empty_strided(x.shape, strides, dtype=x.dtype, device=context.place).copy_(tensors[x])
                for x, strides in simple.outputs
            ]
            for target, new in [(tensors[target], tensors[x].clone()) for target, x in simple.updates]:
                target.copy_(new)
            return outputs

        return Executable(run)
