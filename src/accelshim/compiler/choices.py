"""Which target, and at which precision, compiles for each device under one set of options."""

from __future__ import annotations

import dataclasses

import torch

from accelshim.base.errors import PackageError, StrictError, UnavailableError, unknown_choice
from accelshim.base.ledger import Ledger
from accelshim.base.options import Options
from accelshim.compiler import targets
from accelshim.compiler.passes import PASS_NAMES
from accelshim.compiler.targets.base import Context, Delegate, Target
from accelshim.devices import get_device
from accelshim.store.cache import Cache
from accelshim.store.package import Package


class TargetChoices:
    """Each choice is made once, and noted in `ledger` if it is not the best."""

    def __init__(self, options: Options, ledger: Ledger, cache: Cache, package: Package | None) -> None:
        self.options, self.ledger, self.cache, self.package = options, ledger, cache, package
        self._targets: dict[torch.device, tuple[Target | Delegate, Context]] = {}
        self.passed_over: set[torch.device] = set()  # where the best target cannot be used
        self.packaged: set[torch.device] = set()  # where the package's binaries run

    def target(self, place: torch.device) -> tuple[Target | Delegate, Context]:
        """Raises if the options name a target or a switch that cannot be had."""
        if place not in self._targets:
            context = Context(get_device(place), place, self.options, self.cache)
            target, remark = self._package_target(self.package, context) if self.package else targets.choose(context)
            for name in self.options.disable:
                if name not in (known := (*PASS_NAMES, *target.switches, "warm_start")):
                    raise unknown_choice("name in disable=", name, known)
            if remark:
                self.ledger.note("target", remark)
                self.passed_over.add(place)
            if remark := target.remark():
                self.ledger.note(target.name, remark)
            self._targets[place] = target, dataclasses.replace(context, precision=self._precision(target))
        self.ledger.target = self._targets[place][0].name
        return self._targets[place]

    def _precision(self, target: Target | Delegate) -> str:
        """The one that was asked for, if the target can do it."""
        if self.options.precision == "full" or (reason := target.lacks_int8()) is None:
            return self.options.precision
        if self.options.strict:
            raise StrictError(f"precision='int8' cannot be used, because {reason}. Leave it out, or strict=True.")
        self.ledger.note("precision", f"it stays full, because {reason}")
        targets.warn_once(f"accelshim keeps full precision in place of int8, because {reason}.")
        return "full"

    def _package_target(self, package: Package, context: Context) -> tuple[Target | Delegate, str | None]:
        target = targets.find(package.target if self.options.target == "auto" else self.options.target)
        if not isinstance(target, Target):
            raise PackageError(f"The {target.name} target keeps its own cache, and cannot run a package.")
        lacks = target.unavailable(context)
        try:
            misfit = package.misfit(target.name, target.machine(context))
        except (ImportError, UnavailableError):
            misfit = f"it needs the {target.name} target"
        if misfit is None:
            self.packaged.add(context.place)
            return target, None
        if lacks:
            raise PackageError(
                f"The package {self.options.package} cannot run here: {misfit}. Nor can it be rebuilt: {lacks}"
            )
        return target, f"the package's programs are rebuilt, because {misfit}"
