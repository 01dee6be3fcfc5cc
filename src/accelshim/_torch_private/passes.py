"""What graph passes, boundaries and the Inductor target need."""

from typing import Any

from accelshim._torch_private import lazy

NAMES = {
    "CONJ": "torch:ops.aten._conj.default",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "OpNamespace": "torch._ops:_OpNamespace",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "SOFTMAX": "torch:ops.aten._softmax.default",
    "TO_COPY": "torch:ops.aten._to_copy.default",
    "UNSAFE_VIEW": "torch:ops.aten._unsafe_view.default",
    "compile_fx": "torch._inductor.compile_fx:compile_fx",
    "has_triton": "torch.utils._triton:has_triton",
    "inductor_cpp_compiler": "torch._inductor.cpp_builder:get_cpp_compiler",
}

__getattr__ = lazy(globals(), NAMES)


def schema(op: Any) -> Any:
    return op._schema
