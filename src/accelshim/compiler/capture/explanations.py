"""What a guard that does not hold is about, and how to say that to the user."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch

from accelshim._torch_private.modules import children
from accelshim.compiler.capture.guards import PATH, READ, Change, GuardSet

_SIZE = re.compile(r"\.(shape|ndim|size\(\)|stride\(\)|storage_offset\(\))")
_ARGUMENT = re.compile(r"(?<![\w.])(?:kw)?args((?:\[[^\]]+\])*)")
_SUBMODULE = re.compile(r"(?<![\w.])module((?:\.\w+)*)")
_TENSOR = re.compile(rf"{_ARGUMENT.pattern}|(?<![\w.])module(?:\.\w+\b(?!\())*")
_OF_LORA = re.compile(r"\.(lora_\w+|_active_adapter|_disable_adapters|merged_adapters|scaling)\b")


def only_values_differ(guards: GuardSet, call: Any) -> bool:
    """Whether the guards would hold for `call`, but for the values in tensors."""
    return all(READ.search(spelled_out(guards, change.guard.expr)) for change in guards.changes(*call))


def other_than_sizes(guards: GuardSet, changes: Sequence[Change]) -> dict[str, Change]:
    """Those of `changes` that are of neither sizes nor values, by their guard as any trace would spell it."""
    spelled = ((spelled_out(guards, change.guard.expr), change) for change in changes)
    return {expr: change for expr, change in spelled if not is_size(expr) and not READ.search(expr)}


def explain(guards: GuardSet, changes: Sequence[Change], module: torch.nn.Module) -> str:
    """The most telling of `changes`. One that still has a value says more than those of what it replaced."""
    spelled = [(spelled_out(guards, change.guard.expr), change) for change in changes]
    if text := _lora_change(guards, [expr for expr, _ in spelled], module):
        return text
    expr, (guard, now) = min(
        spelled, key=lambda pair: (pair[1].now == "gone", bool(READ.search(pair[0])), is_size(pair[0]))
    )
    if found := re.match(r"(?:members|flags)\((.+?)(?:, '[^']*')?\)$", expr):
        before, after = (set(re.findall(r"\('(\w+)', (.*?)\)(?=, \('|\)$)", text)) for text in (guard.expected, now))
        names = ", ".join(sorted({name for name, _ in before ^ after})[:3])
        owner = re.sub(r"^type\((.+)\)(\.__mro__\[\d+\])?$", r"the class of \1", found[1])
        return f"{names} changed on {_name(owner)}"
    return _in_words(expr, _short(guard.expected), _short(now))


def spelled_out(guards: GuardSet, expr: str) -> str:
    """A guard's expression as a person would write it."""
    while PATH.search(expr):
        expr = PATH.sub(lambda match: guards.paths[match[0]], expr)
    expr = re.sub(r"\.__dict__\['(\w+)'\]", r".\1", expr)
    expr = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", expr)
    return re.sub(r"modules\['([\w.]+)'\]", r"\1", expr)


def _in_words(expr: str, was: str, now: str) -> str:
    if found := re.match(r"source_digest\((.+)\)", expr):
        return f"the source file of {found[1]} was edited"
    if expr == "environment()":
        return "an environment variable changed"
    if found := READ.search(expr):
        tensor = _TENSOR.search(expr, found.end())
        return f"it branches on the values in {_name(tensor[0]) if tensor else 'a tensor'}, and they lead another way"
    if is_size(expr):
        return _size_change(expr, was, now)
    if found := re.match(r"(?:len|hook_kinds)\((.+?)(\._forward(?:_pre)?_hooks)?\)$", expr):
        if found[2] and was.isdecimal() and now.isdecimal():
            return f"a hook was {'added to' if int(now) > int(was) else 'removed from'} {_name(found[1])}"
        if expr.startswith("hook_kinds"):
            return f"the hooks of {_name(found[1])} changed"
    if found := re.match(r"(.+?)\._forward(?:_pre)?_hooks", expr.rpartition("(")[2]):
        return f"the hooks of {_name(found[1])} changed"
    if found := re.fullmatch(r"layout\((.+)\)", expr):
        if ", device(" not in now:
            return f"{_name(found[1])} is now {'None' if 'NoneType' in now else 'no plain tensor'}"
        dtypes = [text.strip("()").split(", ")[0].removeprefix("torch.") for text in (was, now)]
        what, values = ("dtype", dtypes) if dtypes[0] != dtypes[1] else ("device", [was, now])
        return f"the {what} of {_name(found[1])} changed from {values[0]} to {values[1]}"
    if found := re.fullmatch(r"(.+) is (None|True|False)", expr):
        if found[2] != "None" and was == "True":
            return f"{_name(found[1])} was {found[2]} and is {found[2] != 'True'}"
        return f"{_name(found[1])} {'is no longer' if was == 'True' else 'is now'} {found[2]}"
    if found := re.fullmatch(r"type\((.+)\) is .+", expr):
        return f"{_name(found[1])} was replaced by an object of another class"
    if found := re.fullmatch(r"(.+) is held\[\d+\]", expr):
        return f"{_name(found[1])} was replaced"
    if found := re.fullmatch(r"'(\w+)' in (.+)\.__dict__|hasattr\((.+), '(\w+)'\)", expr):
        owner = _name(found[2] or found[3])
        return f"{found[1] or found[4]} was {'set on' if now == 'True' else 'removed from'} {owner}"
    if found := re.fullmatch(r"(type|len|tuple|repr|describe|str)\((.+?)(\._modules)?\)", expr):
        what = {"type": "the class of ", "len": "the length of ", "tuple": "the list of names in "}.get(found[1], "")
        if found[1] == "type":
            was, now = (text.rpartition(".")[2] for text in (was, now))
        return f"{what}{_name(found[2])} was {was} and is {now}"
    if expr.endswith(".__code__"):
        return f"a function was replaced: {_name(expr)} was {was} and is {now}"
    return f"{_name(expr)} was {was} and is {now}"


def is_size(expr: str) -> bool:
    return not READ.search(expr) and (bool(_SIZE.search(expr)) or expr.startswith("bool("))


def _size_change(expr: str, was: str, now: str) -> str:
    """Where the model's inputs do not tell: all that is known is a guard on one of the region's own tensors."""
    tensor = _ARGUMENT.search(expr) or _SUBMODULE.search(expr)
    name = (
        _name(tensor[0].removesuffix(".shape").removesuffix(".size").removesuffix(".stride")) if tensor else "an input"
    )
    if expr.endswith(".shape") and not expr.startswith("bool("):
        old, new = (re.findall(r"\d+", text) for text in (was, now))
        if name.startswith(("input", "the argument")) and len(old) == len(new) > 1 and old[1:] == new[1:]:
            return f"the batch size changed from {old[0]} to {new[0]}"
        return f"the shape of {name} changed from {'x'.join(old) or 'a scalar'} to {'x'.join(new) or 'a scalar'}"
    if ".size()" in expr or not _SIZE.search(expr):
        return f"{name} has a size that the earlier trace does not cover"
    return f"the {'number of dimensions' if '.ndim' in expr else 'memory layout'} of {name} changed"


def _lora_change(guards: GuardSet, changed: Sequence[str], module: torch.nn.Module) -> str | None:
    """peft wraps a layer in another, which holds it as `base_layer`."""
    paths = (spelled_out(guards, name) for name in guards.paths)
    before = {path.removesuffix(".base_layer") for path in paths if re.fullmatch(r"[\w.]+\.base_layer", path)}
    now = {path for path, layer in module.named_modules(prefix="module") if "base_layer" in children(layer)}
    touched = {found[0] for expr in changed for found in _SUBMODULE.finditer(expr)}

    def among(layers: set[str]) -> str:
        hit = (_name(layer) for layer in layers if any(f"{path}.".startswith(f"{layer}.") for path in touched))
        return ", ".join(sorted({re.sub(r".*\.(?=\D)", "", name) for name in hit}))

    if layers := among(now - before):
        return f"a LoRA was added to {layers}"
    if layers := among(before - now):
        return f"a LoRA was removed from {layers}"
    if all(map(_OF_LORA.search, changed)) and (layers := among(now)):
        return f"the LoRAs of {layers} were switched, scaled, merged or added to"
    return None


def _name(expr: str) -> str:
    """`expr` without the names `module`, `args` and `kwargs`, which are ours."""

    def argument(found: re.Match[str]) -> str:
        if names := re.findall(r"'(\w+)'", found[1]):
            return f"the argument {names[-1]}"
        return f"input {int(found[1][1:-1]) + 1}" if re.fullmatch(r"\[\d+\]", found[1]) else "the inputs"

    expr = re.sub(r"type\(([^()]+)\)(\.__mro__\[\d+\])?(?=\.)", r"\1", expr)
    return _SUBMODULE.sub(lambda found: found[1][1:] or "this module", _ARGUMENT.sub(argument, expr))


def _short(fingerprint: str) -> str:
    return fingerprint.partition(" < ")[0][:80]
