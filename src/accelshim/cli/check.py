"""`accelshim check`: run a pipeline on a device, stock and accelerated, and say what breaks or stalls, and where."""

from __future__ import annotations

import argparse
import collections
import contextlib
import os
import traceback
from collections.abc import Callable, Sized
from typing import TYPE_CHECKING, Any, NamedTuple

from accelshim.adapters import pipeline_calls
from accelshim.base.errors import OptionError
from accelshim.cli.loading import load_pipeline
from accelshim.cli.pipeline import add_pipeline_arguments, call_arguments, refusals_explained
from accelshim.cli.tables import print_table

if TYPE_CHECKING:
    import torch

    from accelshim.testing import Emulation

_STEPS = 4
_TOLERANCE = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}  # relative L2 error of a whole run's output


class Finding(NamedTuple):
    kind: str
    what: str
    where: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_pipeline_arguments(parser)
    add = parser.add_argument
    add("--device", required=True, help="such as neuron or npu; one that is not present is emulated")
    add("--emulate", action="store_true", help="emulate the device even if it is present")
    add("--stand-ins", action="store_true", help="on an emulated device, also stand in for its vendor's libraries")
    add("--target", default="auto", help="the compiler (default: the device's)")
    add("--attention", default="auto", help="the attention kernel (default: the device's)")
    add("--no-compile", action="store_true", help="check the adapters alone")


def run(args: argparse.Namespace) -> int:
    if args.emulate:  # an installed vendor package would take torch's one spare device as torch is imported
        os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    from accelshim import accel_report, enable_accel

    place, emulation = _find_device(args)
    options: dict[str, Any] = {"compile": not args.no_compile, "target": args.target, "attention": args.attention}
    _refuse_bad_options(options, place)
    pipe = load_pipeline(args)
    keywords = _keywords(pipe, args)
    with refusals_explained(pipe):
        expected = _output(pipe, keywords, args.seed)

    stock, summary = _examine(lambda: pipe.to(place), keywords, expected, emulation, args)
    _show("Stock", stock, summary)

    pipe = None  # the stock run has left some of its state on the device, and two copies may not fit
    pipe = enable_accel(load_pipeline(args), device=place, **options)
    left, summary = _examine(lambda: pipe, keywords, expected, emulation, args)
    report = accel_report(pipe).to_dict()
    left += [Finding("not compiled", item["reason"], item["where"]) for item in report["fallbacks"]]
    if report["target"] is not None:
        summary += f"; {report['compiled_calls']} compiled calls on the {report['target']} target"
    _show("With accelshim", left, summary)
    return 1 if left else 0


def _refuse_bad_options(options: dict[str, Any], place: torch.device) -> None:
    """Now, and not after the stock run."""
    from accelshim.adapters.repairs.attention import select_kernel
    from accelshim.base.ledger import Ledger
    from accelshim.base.options import Options
    from accelshim.compiler.backend import Compiler

    select_kernel(options["attention"], place)
    Compiler(Options.parse(options), Ledger()).check(place)


def _find_device(args: argparse.Namespace) -> tuple[torch.device, Emulation | None]:
    from accelshim.devices import get_device, probes
    from accelshim.devices.registry import records
    from accelshim.devices.selection import resolve_device
    from accelshim.testing import emulate
    from accelshim.testing.stand_ins import PACKAGES, stand_in

    record = get_device(args.device)
    absent = "--emulate was given" if args.emulate else probes.device_problem(record)
    if not absent:
        if args.stand_ins:
            raise OptionError(f"{record.name} is present: leave out --stand-ins, or add --emulate.")
        place = resolve_device(args.device)
        print(f"Running on the real {place} and comparing with the CPU. To count syncs too, add --emulate.\n")
        return place, None
    packages = [name for name, device in PACKAGES.items() if args.stand_ins and device == record.name]
    if args.stand_ins and not packages:
        served = ", ".join(sorted(set(PACKAGES.values())))
        raise OptionError(f"There is no stand-in for {record.name}: leave out --stand-ins. Devices with one: {served}.")
    emulation = emulate(record.name)
    limits = "what its record forbids" if record.name in records() else "everything optional, since it has no record"
    print(f"Emulating {record.name} on the CPU: {absent}.\nThe emulated device refuses {limits}.")
    for package in packages:
        stand_in(package)
        print(f"Standing in for {package}.")
    print(f"What follows is {probes.NOT_ON_HARDWARE}.\n")
    return emulation.device, emulation


def _keywords(pipe: Any, args: argparse.Namespace) -> dict[str, Any]:
    accepted = pipeline_calls.parameters(pipe)
    keywords = call_arguments(pipe, args, default_prompt="a lighthouse")
    if "num_inference_steps" in accepted:
        keywords.setdefault("num_inference_steps", _STEPS)
    if "output_type" in accepted:
        keywords["output_type"] = "np"
    return keywords


def _output(pipe: Any, keywords: dict[str, Any], seed: int) -> torch.Tensor:
    import numpy as np
    import torch

    pipeline_calls.show_progress(pipe, False)
    torch.manual_seed(seed)
    output = pipeline_calls.results(pipe, keywords)
    return (output.cpu() if isinstance(output, torch.Tensor) else torch.from_numpy(np.array(output))).double()


def _examine(
    prepare: Callable[[], Any],
    keywords: dict[str, Any],
    expected: torch.Tensor,
    emulation: Emulation | None,
    args: argparse.Namespace,
) -> tuple[list[Finding], str]:
    """What is wrong with a run of the pipeline that `prepare` returns, and a line about the run."""
    from accelshim.base.compare import relative_error

    findings: list[Finding] = []
    summary = "it did not finish"
    with emulation.watch(refuse=False, forget_shapes=True) if emulation else contextlib.nullcontext():
        try:
            pipe = prepare()
            error = relative_error(_output(pipe, keywords, args.seed), expected)
            summary = f"the output is {error:.1e} from the CPU's"
            if error > _TOLERANCE[args.dtype]:
                findings.append(Finding("differs", "one seed does not give the CPU's output"))
            if emulation is not None:
                summary += f", with {_count(emulation.syncs, 'sync')}"
                findings += _stalls(pipe, keywords, args.seed, emulation)
        except Exception as failure:  # whatever goes wrong on the device is the finding
            findings.append(Finding("breaks", f"{type(failure).__name__}: {failure}".splitlines()[0], _line(failure)))
    refused = {(event.what, event.where): event.op for event in (emulation.refusals if emulation else [])}
    return [Finding("breaks", f"no {what} ({op})", where) for (what, where), op in refused.items()] + findings, summary


def _stalls(pipe: Any, keywords: dict[str, Any], seed: int, emulation: Emulation) -> list[Finding]:
    """The syncs and new shapes that come with more steps. Those that a run has only once cost little."""
    if (steps := keywords.get("num_inference_steps")) is None:
        return []
    syncs, shapes = collections.Counter(emulation.syncs), len(emulation.new_shapes)
    emulation.syncs.clear()
    _output(pipe, {**keywords, "num_inference_steps": 2 * steps}, seed)
    findings = [
        Finding("stalls", f"{event.what}: {more} more with {steps} more steps", event.where)
        for event, more in (collections.Counter(emulation.syncs) - syncs).items()
    ]
    if emulation.record.static_shapes:
        builds = collections.Counter((event.op, event.where) for event in emulation.new_shapes[shapes:])
        findings += [
            Finding("stalls", f"{op} builds {count} new shapes in {steps} more steps", where)
            for (op, where), count in builds.items()
            if count >= max(steps, 2)
        ]
    return findings


def _line(failure: Exception) -> str:
    from accelshim.testing.emulated.emulation import MACHINERY

    frames = traceback.extract_tb(failure.__traceback__)
    frame = next((frame for frame in reversed(frames) if not frame.filename.startswith(MACHINERY)), frames[-1])
    return f"{frame.filename}:{frame.lineno}"


def _count(items: Sized, noun: str) -> str:
    return f"{len(items)} {noun}{'s' * (len(items) != 1)}"


def _show(title: str, findings: list[Finding], summary: str) -> None:
    verdict = _count(findings, "problem") if findings else "nothing breaks or stalls"
    rows = [(kind, what, where.rpartition(f"site-packages{os.sep}")[2]) for kind, what, where in findings]
    print_table(rows, title=f"{title}: {verdict}; {summary}.")
