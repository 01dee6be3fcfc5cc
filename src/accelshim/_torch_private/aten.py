"""The dispatcher, fake tensors and torch's own decompositions."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from accelshim._torch_private import lazy

NAMES = {
    "BelowAutograd": "torch._C:_AutoDispatchBelowADInplaceOrView",
    "CONJ": "torch:ops.aten._conj.default",
    "DispatchKey": "torch._C:DispatchKey",
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "IndexWithTensors": "torch._dynamo._trace_wrapped_higher_order_op:TransformGetItemToIndex",
    "LazyGraphModule": "torch.fx._lazy_graph_module:_LazyGraphModule",
    "OpNamespace": "torch._ops:_OpNamespace",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "SOFTMAX": "torch:ops.aten._softmax.default",
    "TO_COPY": "torch:ops.aten._to_copy.default",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "UNSAFE_VIEW": "torch:ops.aten._unsafe_view.default",
    "auto_functionalized": "torch._higher_order_ops.auto_functionalize:auto_functionalized",
    "decomposition_table": "torch._decomp:decomposition_table",
    "enable_python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "enter_autocast": "torch.amp.autocast_mode:_enter_autocast",
    "exit_autocast": "torch.amp.autocast_mode:_exit_autocast",
    "fake_log": "torch._subclasses.fake_tensor:log",
    "int_mm": "torch:_int_mm",
    "has_kernel": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "safe_softmax": "torch:_safe_softmax",
    "sdpa_backends": "torch.nn.attention:_cur_sdpa_kernel_backends",
    "sdpa_choice": "torch:_fused_sdp_choice",
}

__getattr__ = lazy(globals(), NAMES)


def schema(op: Any) -> torch.FunctionSchema:
    return op._schema


def register_fake(name: str, function: Callable[..., Any], library: torch.library.Library) -> None:
    """torch asks `inspect` for its caller's module, which would go through the files of all modules to find it."""
    inspect.modulesbyfile[inspect.getabsfile(register_fake)] = __name__
    torch.library.register_fake(name, function, lib=library)
