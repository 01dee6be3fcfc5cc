"""Operators that take graphs as arguments, which are inlined unless the target takes them whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from accelshim._torch_private import aten as private
from accelshim.base.errors import CompileError
from accelshim.compiler import fused_ops
from accelshim.compiler.aten.recorder import Recorder


def spelling(target: Any) -> Any:
    """The function to trace in place of `target`, which is `target` itself unless it is a higher-order operator."""
    if not isinstance(target, private.HigherOrderOperator):
        return target
    if target.name() not in _SPELLINGS:
        raise CompileError("it is a higher-order operator with no lowering")
    return _SPELLINGS[target.name()]


def record_whole(recorder: Recorder, target: Any, args: Sequence[Any]) -> Any:
    """Record `flex_attention` as one node, with its subgraphs as attributes of the graph."""
    with recorder:
        args = (*_autocast(*args[:3]), *args[3:])
    with torch.autocast(args[0].device.type, enabled=False):
        result = target(*args)
    recorder.tape.record(target, args, {}, result)
    return result


def _autocast(*tensors: Tensor) -> Sequence[Tensor]:
    kind = tensors[0].device.type
    casts = torch.is_autocast_enabled(kind) and tensors[0].dtype != torch.float64
    return [x.to(torch.get_autocast_dtype(kind)) for x in tensors] if casts else tensors


def _flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's log-sum-exp and greatest score in base 2. What nobody reads is dropped later.

    As in eager, the mask function alone decides what is seen: the table of blocks only says what a kernel may skip.
    """
    query, key, value = _autocast(query, key, value)
    with torch.autocast(query.device.type, enabled=False):
        wide = torch.promote_types(query.dtype, torch.float32)
        keys, values = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = query.to(wide) @ keys.to(wide).transpose(-2, -1) * scale
        positions = [torch.arange(size, device=query.device) for size in scores.shape]
        seen = _everywhere(block_mask[-1], [], positions, mask_buffers)
        scores = torch.where(seen, _everywhere(score_mod, [scores], positions, score_buffers), -math.inf)
        if score_mod.graph.output_node().all_input_nodes == [next(iter(score_mod.graph.nodes))]:  # it changes no score
            output = fused_ops.attention(query, key, value, seen, scale, False)
        else:
            output = private.safe_softmax(scores, -1).to(query.dtype) @ values
        return output, scores.logsumexp(-1) / math.log(2), scores.amax(-1) / math.log(2)


def _everywhere(function: Any, scores: list[Tensor], positions: list[Tensor], buffers: Sequence[Any]) -> Tensor:
    """A function of one batch, head, query and key, for all of them."""
    for dim in reversed(range(len(positions))):
        mapped = [0 if other == dim else None for other in range(len(positions))]
        function = torch.vmap(function, (*[0] * len(scores), *mapped, *[None] * len(buffers)))
    with private.IndexWithTensors():
        return function(*scores, *positions, *buffers)


_SPELLINGS: dict[str, Callable[..., Any]] = {
    "flex_attention": _flex_attention,
    "tag_activation_checkpoint": lambda body, *args, **settings: body(*args),  # it matters only to gradients
}
