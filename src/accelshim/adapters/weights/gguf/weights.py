"""Which tensors of a file make each weight of its model. A tensor that is left over makes us refuse the file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import gguf
import torch

from accelshim.adapters.weights.gguf.architectures import Architecture
from accelshim.adapters.weights.gguf.file import GgufFile, Weight
from accelshim.base.errors import AccelError, UnavailableError

# The weights of a layer that the gguf package's table lacks, by the ending of the model's name for them.
_NAMES_IN_LAYER = {
    "mlp.gate.weight": "ffn_gate_inp.weight",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "e_score_correction_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.in_proj_qkvz.weight": "ssm_qkvz.weight",
}
# The weights that a file holds in two tensors, whose rows are to be joined.
_HALVES = {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"), "ssm_qkvz": ("attn_qkv", "attn_gate")}
_STACKED = re.compile(r"(model\.altup_\w*projections)\.(\d+)\.weight")  # Gemma 3n's are one tensor


class Source(NamedTuple):
    """A weight is the `part` of these tensors, joined. With no tensors, it is zero."""

    tensors: tuple[str, ...]
    part: int | slice = slice(None)
    is_converted: bool = True  # or it lies as the model has it


def read(file: GgufFile, architecture: Architecture, model: Any, used: set[str]) -> Iterator[tuple[str, Weight]]:
    """The weights of `model`, which may be on the meta device, but for the tied ones. `used` tensors are no weights."""
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    sources = _sources(file, architecture, model, shapes)
    used = used.union(*(source.tensors for source in sources.values()))
    if left := [name for name in file.tensors if name not in used and not _is_spare(name, file, model.config)]:
        raise AccelError(
            f"{file.path} has {len(left)} tensors, such as {left[0]}, for which {type(model).__name__} has no place. "
            "Without them the model would give other results."
        )
    for name, source in sources.items():
        weight = _read(file, source, shapes[name])
        has_sizes = weight is not None and sorted(_squeezed(weight.shape)) == sorted(_squeezed(shapes[name]))
        if weight is not None and has_sizes and source.is_converted:
            weight = architecture.layout(name, weight, model.config)
        if weight is None or _squeezed(weight.shape) != _squeezed(shapes[name]):
            tensors = " and ".join(source.tensors)
            raise AccelError(f"{file.path} has a shape for {tensors} that does not fit its own config.")
        if weight.shape != shapes[name]:  # the converter drops dimensions of size 1
            weight = Weight(weight.values().reshape(shapes[name]), "f32")
        yield name, weight


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _read(file: GgufFile, source: Source, shape: tuple[int, ...]) -> Weight | None:
    """None if its halves do not fit each other."""
    if not source.tensors:
        return Weight(torch.zeros(shape), "f32")
    weight, *others = (file.tensors[name].read() for name in source.tensors)
    for other in others:
        if (weight.shape[:-2], weight.shape[-1]) != (other.shape[:-2], other.shape[-1]):
            return None
        if other.format == weight.format:
            weight = weight.holding(torch.cat([weight.data, other.data], -2))
        else:  # one packed weight has one format
            weight = Weight(torch.cat([weight.values(), other.values()], -2), "f32")
    return weight if source.part == slice(None) else weight.holding(weight.data[source.part].clone())


def _sources(
    file: GgufFile, architecture: Architecture, model: Any, shapes: dict[str, tuple[int, ...]]
) -> dict[str, Source]:
    table, ties = _name_table(file, model.config), model.all_tied_weights_keys
    names = {name: _name_in_file(name, table) for name in shapes}
    shapes_in_file = {names[name]: shape for name, shape in shapes.items()}
    sources, missing = {}, []
    for name, theirs in names.items():
        if name in ties and (theirs not in file.tensors or theirs == names[ties[name]]):
            continue
        if stacked := _STACKED.fullmatch(name):
            source = Source((f"{table.get_name(stacked[1])}.weight",), int(stacked[2]))
        elif theirs not in file.tensors and (earlier := theirs.replace("ssm_qkvz", "ssm_in")) in file.tensors:
            source = Source((earlier,), is_converted=False)  # the first files of Qwen3-Next
        else:
            source = Source((theirs,)) if theirs in file.tensors else _joined_or_split(theirs, shapes_in_file)
        if all(tensor in file.tensors for tensor in source.tensors):
            sources[name] = source
        elif architecture.has_optional_biases and name.endswith(".bias"):
            sources[name] = Source(())
        else:
            missing.append(name)
    if missing:
        raise AccelError(f"{file.path} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    return sources


def _joined_or_split(name: str, shapes: dict[str, tuple[int, ...]]) -> Source:
    """Where else a file may hold the weight that would be the tensor `name`."""
    if match := re.fullmatch(r"(blk\.\d+)\.(\w+)\.(weight|bias)", name):
        layer, kind, ending = match.groups()
        if kind in _HALVES:
            return Source(tuple(f"{layer}.{half}.{ending}" for half in _HALVES[kind]))
        if kind in ("attn_q", "attn_k", "attn_v"):
            start = sum(shapes[f"{layer}.attn_{part}.{ending}"][0] for part in "qkv"[: "qkv".index(kind[-1])])
            return Source((f"{layer}.attn_qkv.{ending}",), slice(start, start + shapes[name][0]))
    return Source((name,))


def _name_table(file: GgufFile, config: Any) -> Any:
    """The converter's own, from transformers' names to the file's."""
    codes = {name: code for code, name in gguf.MODEL_ARCH_NAMES.items()}
    if file.architecture not in codes:
        raise UnavailableError(f"The architecture {file.architecture} needs a newer gguf: pip install --upgrade gguf")
    layers = max(config.num_hidden_layers, getattr(config, "num_decoder_layers", 0))
    return gguf.get_tensor_name_map(codes[file.architecture], layers)


def _name_in_file(name: str, table: Any) -> str:
    for ending, theirs in _NAMES_IN_LAYER.items():
        if name.endswith(f".{ending}"):
            return f"blk.{name.split('.')[2]}.{theirs}"
    full = f"{name}.weight" if name.endswith(("_scalar", "_scale")) else name
    found = (table.get_name(each, (".weight", ".bias")) for each in (full, full.removeprefix("transformer.")))
    return next(filter(None, found), name)


def _is_spare(name: str, file: GgufFile, config: Any) -> bool:
    """Whether the converter copies this tensor from the checkpoint, though the model never reads it."""
    if not (match := re.match(r"blk\.(\d+)\.(\w+)", name)):
        return name == "dec.blk.0.cross_attn_rel_b.weight"
    layer, layers = int(match[1]), config.num_hidden_layers
    if layer >= layers:  # it predicts further tokens, or the caller has asked for fewer layers
        return layer < file.fields[f"{file.architecture}.block_count"].contents()
    shares_keys = layer >= layers - getattr(config, "num_kv_shared_layers", 0)
    return shares_keys and match[2] in ("attn_k", "attn_v", "attn_k_norm")
