"""Who is told that it is being traced. Everyone else hears what eager tells them, and so takes eager's branches.

transformers, for one, builds other masks and picks other algorithms when it believes that it is traced.
"""

from __future__ import annotations

from collections.abc import Iterable

_PACKAGES = ("torch", "diffusers", "accelshim", "torchao", "bitsandbytes", "kernels")
_IMPORT_UTILS = "transformers.utils.import_utils"
# These only pass the question on, so the one who asks is their caller.
_RELAYS = {
    (_IMPORT_UTILS, name)
    for name in ("is_tracing", "is_torchdynamo_compiling", "is_exporting", "is_torchdynamo_exporting")
}
# These ask only to stay traceable: both branches compute the same. By module and qualified name.
_SAME_EITHER_WAY = {
    _IMPORT_UTILS: ("torch_compilable_check",),
    "transformers.utils.output_capturing": ("CompileableContextVar.set",),
    "transformers.pytorch_utils": ("compile_compatible_method_lru_cache.<locals>.decorator.<locals>.wrapper",),
    "transformers.integrations.moe": ("_unsort", "_can_use_grouped_mm", "get_best_experts_implementation"),
    "transformers.integrations.flex_attention": ("compile_friendly_flex_attention",),
    "transformers.modeling_attn_mask_utils": ("AttentionMaskConverter._make_causal_mask",),
    # The rest leave out a warning, or a registration with pytree.
    "transformers.modeling_utils": ("PreTrainedModel.warn_if_padding_and_no_attention_mask",),
    "transformers.integrations.hub_kernels": (
        "use_kernel_func_from_hub_with_fallback.<locals>.decorator.<locals>.wrapped",
    ),
    "transformers.utils.deprecation": ("deprecate_kwarg.<locals>.wrapper.<locals>.wrapped_func",),
    "transformers.utils.generic": (
        "_register_model_output_pytree_node",
        "_rename_kwargs_for_bc",
        "ModelOutput.past_key_values",
        "ModelOutput.cache_params",
        "ModelOutput._replace_old_cache_name",
    ),
}
# Dynamo cannot trace these queries, and no stream is captured during a trace.
ALWAYS_FALSE = {(_IMPORT_UTILS, "is_cuda_stream_capturing"), (_IMPORT_UTILS, "is_xpu_stream_capturing")}


def is_told(callers: Iterable[tuple[str, str]]) -> bool:
    """`callers` are the module and the qualified name of each function that is running, innermost first."""
    module, name = next(caller for caller in callers if caller not in _RELAYS)
    return module.partition(".")[0] in _PACKAGES or name in _SAME_EITHER_WAY.get(module, ())
