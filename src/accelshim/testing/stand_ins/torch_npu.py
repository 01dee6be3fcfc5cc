"""The stand-in for `torch_npu`: its attention kernel, torchair, and its take-over of Inductor.

A true mask entry hides a key, the layout and the number of heads must agree, and torchair takes no custom op. As an
Ascend 310 it lacks the fused attention kernel.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch

from accelshim._torch_private import devices as private
from accelshim.testing.stand_ins.log import Log, add_module, custom_ops, plain_attention


def install(log: Log) -> None:
    def npu_fusion_attention(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        head_num: int,
        input_layout: str,
        *,
        atten_mask: torch.Tensor | None = None,
        scale: float = 1.0,
    ) -> tuple[Any, ...]:
        if input_layout not in ("BNSD", "BSND") or query.shape[input_layout.index("N")] != head_num:
            raise RuntimeError(f"{tuple(query.shape)} is not {input_layout} with {head_num} heads")
        if query.device.type != "npu" or (atten_mask is not None and atten_mask.dtype is not torch.bool):
            raise RuntimeError("npu_fusion_attention takes npu tensors and a bool mask")
        if log.ascend_310:
            raise RuntimeError("npu_fusion_attention is not supported on this chip")
        log.attention_calls.append({"masked": atten_mask is not None})
        heads = input_layout.index("N")
        tensors = [tensor.transpose(1, heads) for tensor in (query, key, value)]
        out = plain_attention(tensors, None if atten_mask is None else ~atten_mask, scale)  # a true entry hides
        return out.transpose(1, heads), None, None

    def torchair(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        for name in custom_ops(graph):
            raise NotImplementedError(f"{name} has no converter")
        return log.build("npu", graph)

    stock_inductor = private.InductorBackend.__call__

    def inductor(self: Any, graph: torch.fx.GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        if not any(isinstance(value, torch.Tensor) and value.device.type == "npu" for value in inputs):
            return stock_inductor(self, graph, inputs, **kwargs)
        generator = os.environ.get("TORCHINDUCTOR_NPU_BACKEND", "default")
        return log.build("inductor", graph, generator=generator, **self.config)

    add_module("torch_npu", npu_fusion_attention=npu_fusion_attention)
    private.register_backend(torchair, name="npu")
    private.InductorBackend.__call__ = inductor
