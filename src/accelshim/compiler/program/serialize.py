"""Programs as JSON, for caches and exported packages. Reading one runs no code.

`values` lists [id, dtype, shape], and the rest refers to values by id. A tuple is a list. What JSON has no word for is
an object with one key: {"sym": "2*s0"}, {"float": "-inf"}, {"complex": [0, 1]}, {"device": "cpu"}, {"torch": "int64"}.
"""

from __future__ import annotations

import json
import math
from typing import Any

import torch

from accelshim.base.errors import CompileError
from accelshim.compiler.program.ir import Input, Op, Origin, Output, Program, Sym, Value

FORMAT = 1
_NAMED = (torch.dtype, torch.layout, torch.memory_format)


def dumps(program: Program) -> str:
    values = [item.value for item in program.inputs] + [result for op in program.ops for result in op.results]
    origins = {origin: number for number, origin in enumerate(dict.fromkeys(op.origin for op in program.ops))}
    document = {
        "format": FORMAT,
        "symbols": program.symbols,
        "values": [[value.id, _name(value.dtype), _encode(value.shape)] for value in values],
        "origins": list(origins),
        "inputs": [[item.value.id, _encode(item.strides), item.host] for item in program.inputs],
        "ops": [
            [
                op.kind,
                [operand.id for operand in op.operands],
                {name: _encode(item) for name, item in sorted(op.attrs.items())},
                [result.id for result in op.results],
                origins[op.origin],
            ]
            for op in program.ops
        ],
        "outputs": [[item.value.id, _encode(item.strides)] for item in program.outputs],
        "updates": [[target.id, value.id] for target, value in program.updates],
    }
    return json.dumps(document, separators=(",", ":"), allow_nan=False)


def loads(text: str | bytes) -> Program:
    """Raises CompileError for anything that `dumps` did not write. It does not check the ops; `verify` does."""
    try:
        document = json.loads(text)
        if document["format"] != FORMAT:
            raise CompileError(
                f"The stored program has format {document['format']!r}, and this accelshim reads format {FORMAT}. "
                "Upgrade accelshim, or store the program again."
            )
        value = {n: Value(n, _named(dtype), _decode(shape)) for n, dtype, shape in document["values"]}.__getitem__
        origins = [Origin(*origin) for origin in document["origins"]]
        ops = []
        for kind, operands, attrs, results, origin in document["ops"]:
            decoded = {name: _decode(item) for name, item in attrs.items()}
            ops.append(Op(kind, tuple(map(value, operands)), decoded, tuple(map(value, results)), origins[origin]))
        return Program(
            tuple(Input(value(n), _decode(strides), host) for n, strides, host in document["inputs"]),
            tuple(ops),
            tuple(Output(value(n), _decode(strides)) for n, strides in document["outputs"]),
            tuple((value(target), value(n)) for target, n in document["updates"]),
            tuple(document["symbols"]),
        )
    except CompileError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise CompileError(f"The stored program is damaged ({type(error).__name__}: {error}).") from error


def _name(item: Any) -> str:
    return str(item).removeprefix("torch.")


def _named(name: str) -> Any:
    if not isinstance(item := vars(torch).get(name), _NAMED):
        raise ValueError(f"{name!r} is no dtype, layout or memory format")
    return item


def _encode(item: Any) -> Any:
    if item is None or isinstance(item, int | str):
        return item
    if isinstance(item, tuple):
        return [_encode(part) for part in item]
    if isinstance(item, float):
        return item if math.isfinite(item) else {"float": repr(item)}
    if isinstance(item, Sym):
        return {"sym": item.expr}
    if isinstance(item, complex):
        return {"complex": _encode((item.real, item.imag))}
    if isinstance(item, torch.device):
        return {"device": str(item)}
    if isinstance(item, _NAMED):
        return {"torch": _name(item)}
    raise CompileError(f"A program cannot hold {item!r}, which is a {type(item).__name__}.")


def _decode(item: Any) -> Any:
    if isinstance(item, list):
        return tuple([part if type(part) is int else _decode(part) for part in item])
    if isinstance(item, dict):
        ((tag, content),) = item.items()
        return _DECODERS[tag](content)
    return item


_DECODERS: dict[str, Any] = {
    "sym": Sym,
    "float": float,
    "complex": lambda parts: complex(*_decode(parts)),
    "device": torch.device,
    "torch": _named,
}
