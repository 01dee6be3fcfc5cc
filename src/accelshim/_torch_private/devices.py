"""Modes, and what it takes to write a torch device in Python."""

from accelshim._torch_private import lazy

NAMES = {
    "function_mode_count": "torch._C:_len_torch_function_stack",
    "function_modes": "torch.overrides:_get_current_function_mode_stack",
    "pop_function_mode": "torch.overrides:_pop_mode",
    "push_function_mode": "torch.overrides:_push_mode",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    "lifts_on_host": "torch._C:_only_lift_cpu_tensors",
    "set_lifts_on_host": "torch._C:_set_only_lift_cpu_tensors",
    "TO_COPY": "torch:ops.aten._to_copy.default",
    "UNSAFE_VIEW": "torch:ops.aten._unsafe_view.default",
    "RESHAPE_ALIAS": "torch:ops.aten._reshape_alias.default",
    "COPY_FROM": "torch:ops.aten._copy_from.default",
    "register_backend": "torch._dynamo:register_backend",
    "Translator": "torch._dynamo.symbolic_convert:InstructionTranslator",
    "InductorBackend": "torch:_TorchCompileInductorWrapper",
    "DispatchKey": "torch._C:DispatchKey",
    "DispatchKeySet": "torch._C:DispatchKeySet",
    "all_op_names": "torch._C:_dispatch_get_all_op_names",
    "has_kernel": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "takes_numbers_as_tensors": "torch._C:_should_allow_numbers_as_tensors",
    "spare_backend_name": "torch._C:_get_privateuse1_backend_name",
    "set_up_python_backend": "torch.utils.backend_registration:_setup_privateuseone_for_python_backend",
    "empty_on_spare_backend": "torch._C:_acc.create_empty_tensor",
    "storage_from_pointer": "torch._C:_construct_storage_from_data_pointer",
    "set_conj": "torch._C:_set_conj",
    "set_neg": "torch._C:_set_neg",
    "printing": "torch:_tensor_str",
    "tensor_text": "torch._tensor_str:_tensor_str",
}

__getattr__ = lazy(globals(), NAMES)
