"""On a device without complex kernels, compute on real and imaginary parts.

A complex tensor there is a `view_as_complex` of a real one, and kernels only see the real tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from accelshim._torch_private import devices as private
from accelshim.adapters.base import Subject
from accelshim.adapters.repairs.calls import Call, Repair
from accelshim.adapters.repairs.eager_mode import Args, EagerRepairs, Kwargs, Proceed, place_of, run_on_host, tensors_of
from accelshim.devices import Device

aten = torch.ops.aten

_FUNCTIONS = frozenset(
    {"polar", "complex", "cfloat", "cdouble", "stft"}
    | {f"fft_{kind}{dims}" for kind in ("fft", "ifft", "rfft", "ihfft") for dims in ("", "2", "n")}
)
_MAKE_COMPLEX = (aten.polar.default, aten.complex.default)


def _skip(subject: Subject, device: Device) -> str | None:
    return f"{device.name} has it" if device.complex else None


def _begin(call: Call) -> None:
    call.mode.dtypes |= {torch.complex32, torch.complex64, torch.complex128, complex}
    call.mode.functions |= _FUNCTIONS
    call.mode.rules.append(functools.partial(_rewrite, call.mode))


def _rewrite(mode: EagerRepairs, proceed: Proceed, op: Any, args: Args, kwargs: Kwargs) -> Any:
    dtypes = [kwargs.get("dtype") or torch.float32, *(tensor.dtype for tensor in tensors_of(args, kwargs))]
    involved = op in _MAKE_COMPLEX or "_fft_" in op.name() or any(dtype.is_complex for dtype in dtypes)
    if not involved or op.is_view or op is private.UNSAFE_VIEW or place_of(args, kwargs) is None:
        return proceed(op, args, kwargs)
    if op in _REWRITES:
        return _REWRITES[op](*args, **kwargs)
    if tensors_of(args, kwargs):
        mode.note(op, "ran on the host: the device has no complex numbers")
    return run_on_host(functools.partial(_rewrite, mode, proceed), op, args, kwargs)


def _pairs(x: torch.Tensor) -> torch.Tensor:
    """Any tensor as real pairs."""
    if x.is_complex() and not x.is_conj():
        return torch.view_as_real(x)
    return torch.stack(torch.broadcast_tensors(*_parts(x)), dim=-1)


def _parts(x: Any) -> tuple[Any, Any]:
    if not isinstance(x, torch.Tensor):
        return x.real, x.imag
    if not x.is_complex():
        return x, torch.zeros((), dtype=x.dtype, device=x.device)
    real, imaginary = torch.view_as_real(x.conj() if x.is_conj() else x).unbind(-1)
    return real, -imaginary if x.is_conj() else imaginary


def _join(real: torch.Tensor, imaginary: torch.Tensor) -> torch.Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary.to(real.dtype)), dim=-1))


def _copy_of(x: torch.Tensor, dtype: torch.dtype | None = None, device: Any = None, **ignored: Any) -> torch.Tensor:
    dtype = dtype or x.dtype
    if not dtype.is_complex:
        return _parts(x)[0].to(device or x.device, dtype, copy=True)
    pairs = _pairs(x).to(device or x.device, dtype.to_real(), copy=True, memory_format=torch.contiguous_format)
    return torch.view_as_complex(pairs)


def _copy_into(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if not target.is_complex():
        return target.copy_(_parts(source)[0])
    if target.is_conj():
        return _copy_into(target.conj(), source.conj()).conj()
    torch.view_as_real(target).copy_(_pairs(source))
    return target


def _add(x: Any, y: Any, alpha: Any = 1) -> torch.Tensor:
    (a, b), (c, d) = _parts(x), _parts(y if alpha == 1 else _multiply(y, alpha) if torch.is_tensor(y) else y * alpha)
    return _join(a + c, b + d)


def _multiply(x: Any, y: Any) -> torch.Tensor:
    (a, b), (c, d) = _parts(x), _parts(y)
    return _join(a * c - b * d, a * d + b * c)


def _polar(size: torch.Tensor, angle: torch.Tensor) -> torch.Tensor:
    return _join(size * angle.cos(), size * angle.sin())


def _gather(function: Callable[..., torch.Tensor], extra: int) -> Callable[..., torch.Tensor]:
    """`cat` or `stack`, whose result has `extra` more dimensions than its parts."""

    def gather(parts: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
        return torch.view_as_complex(function([_pairs(part) for part in parts], dim % (parts[0].dim() + extra)))

    return gather


def _partwise(op: Any) -> Callable[..., torch.Tensor]:
    """An operator that only picks, moves or negates the elements of its first operand."""
    return lambda x, *args, **kwargs: _join(*(op(part, *args, **kwargs) for part in _parts(x)))


def _where(condition: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return _join(*(torch.where(condition, a, b) for a, b in zip(_parts(x), _parts(y), strict=True)))


_PARTWISE = (aten.repeat, aten.gather, aten.index_select, aten.roll, aten.flip, aten.neg)
_REWRITES: dict[Any, Callable[..., Any]] = {
    private.TO_COPY: _copy_of,
    aten.clone.default: _copy_of,
    aten.copy_.default: _copy_into,
    aten.complex.default: _join,
    aten.polar.default: _polar,
    aten.add.Tensor: _add,
    aten.sub.Tensor: lambda x, y, alpha=1: _add(x, y, -alpha),
    aten.mul.Tensor: _multiply,
    aten.cat.default: _gather(torch.cat, 0),
    aten.stack.default: _gather(torch.stack, 1),
    aten.where.self: _where,
    aten.index.Tensor: _partwise(aten.index.Tensor),
    **{op.default: _partwise(op.default) for op in _PARTWISE},
}

COMPLEX = Repair("complex", _skip, _begin, on_moves=True).adapter()
