"""Draw random numbers on the CPU, so that one seed gives the CPU's picture on any device.

ATen's random operators are redirected, so this covers every way in which a pipeline or a scheduler draws noise.
"""

from __future__ import annotations

from typing import Any

import torch

from accelshim.adapters.base import Subject
from accelshim.adapters.compat.diffusers import brownian_tree
from accelshim.adapters.repairs.calls import Call, Repair
from accelshim.adapters.repairs.eager_mode import CPU, Args, Kwargs, Proceed, convert, place_of, run_on_host
from accelshim.devices import Device
from accelshim.devices.limits import is_random, op_name

# These take only a shape and a dtype from their first operand, which therefore need not be read back.
_FILLS = frozenset({"normal_", "uniform_", "random_", "exponential_", "geometric_", "cauchy_", "log_normal_"})
_LIKES = frozenset({"rand_like", "randn_like", "randint_like"})
_FUNCTIONS = frozenset(
    {"rand", "randn", "randint", "randperm", "normal", "bernoulli", "bernoulli_", "multinomial", "poisson", "binomial"}
    | {"dropout", "dropout1d", "dropout2d", "dropout3d", "gumbel_softmax", "_standard_gamma", "_sample_dirichlet"}
)


def _skip(subject: Subject, device: Device) -> str | None:
    wanted = subject.options.host_rng
    if device.name == "cpu":
        return "the CPU is the host"
    if device.draws_on_host(wanted):
        return None
    return "host_rng=False" if wanted is False else f"{device.name} draws its own noise; host_rng=True gives the CPU's"


def _begin(call: Call) -> None:
    call.mode.functions |= _FUNCTIONS | _FILLS | _LIKES
    call.mode.rules.append(_draw_on_host)
    # The SDE solvers make generators of their own, on the device of the sample that their Brownian tree is given.
    if (tree := brownian_tree()) is not None:
        call.intercept(tree, "__init__", _tree_on_host)
        call.intercept(tree, "__call__", lambda draw, *args: draw(*args).to(call.place))


def _tree_on_host(original: Any, tree: Any, sample: torch.Tensor, /, *args: Any, **kwargs: Any) -> None:
    original(tree, torch.empty_like(sample, device=CPU), *args, **kwargs)


def _draw_on_host(proceed: Proceed, op: Any, args: Args, kwargs: Kwargs) -> Any:
    if not is_random(op) or (place := place_of(args, kwargs)) is None:
        return proceed(op, args, kwargs)
    if (generator := kwargs.get("generator")) is not None and generator.device.type != "cpu":
        return proceed(op, args, kwargs)
    if op_name(op) in _LIKES:
        blank = torch.empty_like(args[0], device=CPU)
        noise = op(blank, *args[1:], **{**kwargs, "device": CPU})
        return convert(proceed, noise, device=kwargs.get("device") or place)
    if op.overloadpacket.__name__ in _FILLS:
        noise = op(torch.empty_like(args[0], device=CPU), *args[1:], **kwargs)
        return proceed(torch.ops.aten.copy_.default, (args[0], noise), {})
    return run_on_host(proceed, op, args, kwargs)


HOST_RNG = Repair("host_rng", _skip, _begin).adapter()
