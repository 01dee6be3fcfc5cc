"""The stand-in for `mindiesd` 3.1.0.

Its backend takes no `mode` or `options`, and raises on torch 2.14. Freezing and fast GELU are on and change results,
and the switches are read once. From 4,000 tokens its default attention kernel ignores the mask and computes in fp16.
As an Ascend 310 it lacks the fused kernel, and in float32 its default attends across heads if given them first.
"""

from __future__ import annotations

import functools
import os
import types
from collections.abc import Sequence
from typing import Any

import torch

from accelshim.testing.stand_ins.log import Log, add_module, plain_attention

_PATTERNS = [
    f"enable_{name}"
    for name in (
        *("rms_norm", "rope", "adalayernorm", "fast_gelu", "mul_add", "norm_out_adaln", "qwen_rope"),
        *("wan_adalayernorm", "wan_residual_gate", "wan_rope", "wan_rmsnorm"),
        *("minimax_h3_adaln", "minimax_h3_swiglu", "minimax_h3_gate", "minimax_h3_rmsnorm", "minimax_h3_rope"),
    )
]
REFUSED_TORCH = "2.14"
_FUSED, _LASER, _PROMPT = "fused_attn_score", "ascend_laser_attention", "prompt_flash_attn"
_LONG = 4000  # from this many tokens on it may pick laser attention
_GELUS = (torch.ops.aten.gelu.default, torch.nn.functional.gelu)


class ParametersInvalid(Exception):
    pass


def install(log: Log) -> None:
    class CompilationConfig:
        enable_freezing = True
        fusion_patterns = types.SimpleNamespace(**dict.fromkeys(_PATTERNS, True))

        def __init__(self) -> None:
            raise TypeError("CompilationConfig is set on the class, never instantiated")

    @functools.cache  # they are read once, at the first compile
    def patterns() -> dict[str, bool]:
        return dict(vars(CompilationConfig.fusion_patterns))

    class MindieSDBackend:
        def __call__(self, graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
            run = log.build("mindie", graph, enable_freezing=CompilationConfig.enable_freezing, **patterns())
            if patterns()["enable_fast_gelu"]:
                _use_fast_gelu(graph)
            return _frozen(run) if CompilationConfig.enable_freezing else run

    _add_names("mindiesd", attention_forward=torch.compiler.disable(functools.partial(_attention_forward, log)))
    _add_names("mindiesd.compilation", CompilationConfig=CompilationConfig, MindieSDBackend=MindieSDBackend)
    add_module("mindiesd.utils")
    add_module("mindiesd.utils.exception", ParametersInvalid=ParametersInvalid)


def _add_names(module: str, **names: Any) -> None:
    def load(name: str) -> Any:
        if name not in names:
            raise AttributeError(name)
        if torch.__version__ >= REFUSED_TORCH:
            raise RuntimeError(f"MindIE-SD has no build for torch {torch.__version__}")
        return names[name]

    add_module(module, __getattr__=load)


def _use_fast_gelu(graph: torch.fx.GraphModule) -> None:
    for node in graph.graph.nodes:
        if node.op == "call_function" and node.target in _GELUS and node.kwargs.get("approximate") == "tanh":
            node.target, node.kwargs = _fast_gelu, {}
    graph.recompile()


def _fast_gelu(x: torch.Tensor) -> torch.Tensor:
    return x * torch.sigmoid(1.702 * x)


def _frozen(run: Any) -> Any:
    """`run`, with the weights of its first call for ever."""
    weights: dict[int, torch.Tensor] = {}

    def first_seen(index: int, value: Any) -> Any:
        return weights.setdefault(index, value.clone()) if isinstance(value, torch.nn.Parameter) else value

    return lambda *inputs: run(*(first_seen(index, value) for index, value in enumerate(inputs)))


def _attention_forward(
    log: Log,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
    fused: bool = True,
    head_first: bool = False,
    **kwargs: Any,
) -> torch.Tensor:
    if unknown := set(kwargs) - {"opt_mode", "op_type", "layout"}:
        raise ParametersInvalid(f"there is no option {sorted(unknown)}")
    if scale is not None and type(scale) is not float:
        raise ParametersInvalid(f"scale must be a float, not {type(scale).__name__}")
    if any(tensor.dim() != 4 or tensor.device.type != "npu" for tensor in (query, key, value)):
        raise ParametersInvalid("query, key and value must be 4-d npu tensors")
    heads = 1 if head_first else 2
    tensors = [tensor.transpose(1, heads) for tensor in (query, key, value)]
    if len({tensor.shape[1] for tensor in tensors}) > 1:
        raise ParametersInvalid("query, key and value must have the same number of heads")

    if kwargs.get("opt_mode") == "manual":
        kernel = os.environ.get("MINDIE_SD_FA_TYPE") or kwargs.get("op_type", _FUSED)
        if kernel not in ((_PROMPT,) if log.ascend_310 else (_FUSED, _LASER, _PROMPT)):
            raise ParametersInvalid(f"this chip has no kernel {kernel}")
    elif log.ascend_310:
        kernel = "math" if query.dtype is torch.float32 else _PROMPT
    else:
        kernel = _LASER if tensors[0].shape[2] >= _LONG else _FUSED
    log.attention_calls.append({"masked": attn_mask is not None, "kernel": kernel})
    attends = attn_mask.bool() if attn_mask is not None and kernel != _LASER else None
    if kernel == _LASER:
        tensors = [tensor.half() for tensor in tensors]
    elif kernel == "math":  # it ignores `head_first`
        heads, tensors = 2, [tensor.transpose(1, 2) for tensor in (query, key, value)]
    return plain_attention(tensors, attends, scale or query.shape[-1] ** -0.5).transpose(1, heads).to(query.dtype)
