"""Every model class of diffusers, shrunk from its default config, against itself in eager.

`python -m tests.diffusion.models [CLASS ...]` runs the sweep, with random weights, and prints a line for each.
"""

import argparse
import collections
import multiprocessing
import re
import signal
import sys
import traceback
import warnings

import diffusers
import torch
import torch.utils._pytree as pytree

from accelshim import accel_report, disable_accel, enable_accel
from tests.diffusion.shrinking import calls, shrunk

_MOST_WEIGHTS = 80e6


def classes():
    found = (getattr(diffusers.models, name) for name in dir(diffusers.models) if name[0].isupper())
    models = (each for each in found if isinstance(each, type) and issubclass(each, diffusers.ModelMixin))
    # A "Multi" class is a list of other models.
    return [each.__name__ for each in models if each is not diffusers.ModelMixin and "Multi" not in each.__name__]


@torch.no_grad()
def build(name, **changes):
    cls = getattr(diffusers.models, name)
    config = shrunk(cls) | changes
    with torch.device("meta"):
        if (count := sum(weight.numel() for weight in cls(**config).parameters())) > _MOST_WEIGHTS:
            raise ValueError(f"shrunk, it still has {count:,} weights")
    torch.manual_seed(0)
    model = cls(**config).eval()
    for weight in model.parameters():  # zeros and ones would hide faults, and some are left unset
        if weight.ndim > 1 and weight.numel():
            weight.uniform_(-1, 1).mul_(weight[0].numel() ** -0.5)
        elif weight.numel() and not 0 < weight.std(correction=0) < 10:
            weight.uniform_(0.5, 1)
    return model


@torch.no_grad()
def output(model, call):
    """All the floats that it returns, in one row."""
    torch.manual_seed(0)
    result = model(**pytree.tree_map_only(torch.Tensor, torch.clone, call))
    found = [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()]
    return torch.cat([leaf.flatten().double() for leaf in found])


def accepted_call(model):
    """The first call that stock runs, and its output."""
    errors = [(0, "")]
    for call in calls(model):
        try:
            if (expected := output(model, call)).isfinite().all() and expected.any():
                return call, expected
        except Exception as error:
            lines = [
                frame.lineno for frame in traceback.extract_tb(error.__traceback__) if "diffusers" in frame.filename
            ]
            errors.append(([*lines, 0][0], f"{type(error).__name__}: {error}"))
    raise ValueError(f"no input suits it; the one that got furthest gave {max(errors)[1]}")


def verdict(name, **options):
    """One of "compiles", "split", "partly", "eager", "WRONG", "CRASH" and "no stock", and a reason.

    "split" is with no fallback, but with a region that runs as its parts, since it has no arithmetic or a
    shape that depends on data.
    """
    try:
        call, expected = accepted_call(model := build(name))
    except Exception as error:
        return "no stock", f"{type(error).__name__}: {error}"
    if options["target"] is None:
        return "eager", ""
    try:
        got = output(enable_accel(model, **options), call)
    except Exception as error:
        return "CRASH", f"{type(error).__name__}: {error}"
    report = accel_report(disable_accel(model)).to_dict()
    if got.shape != expected.shape or not (got - expected).norm() <= 1e-4 * expected.norm():
        return "WRONG", f"relative error {(got - expected).norm() / expected.norm():.1e}"
    reasons = report["fallbacks"] + [note for note in report["notes"] if not note["reason"].startswith("traced")]
    reason = "{where}: {reason}".format(**reasons[0]) if reasons else ""
    on_purpose = all(re.search("depends on the data|computes nothing", each["reason"]) for each in reasons)
    if not report["compiled_calls"]:
        return "eager", reason
    if report["fallbacks"] or (report["eager_calls"] and not on_purpose):
        return "partly", reason
    return ("split", reason) if report["eager_calls"] else ("compiles", "")


def _alone(job):
    signal.signal(signal.SIGALRM, lambda *_: (_ for _ in ()).throw(TimeoutError("over five minutes")))
    signal.alarm(300)
    return job[0], *verdict(job[0], target=job[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CLASS")
    parser.add_argument("--target", default="native")
    parser.add_argument("--stock", dest="target", action="store_const", const=None, help="only find what runs in eager")
    parser.add_argument("--jobs", type=int, default=2)
    args, counts = parser.parse_args(), collections.Counter()
    warnings.simplefilter("ignore")
    diffusers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    jobs = [(name, args.target) for name in args.names or classes()]
    verdict("DiTTransformer2DModel", target=args.target)  # each child then starts with everything imported
    with multiprocessing.get_context("fork").Pool(args.jobs, maxtasksperchild=1) as pool:
        for name, outcome, reason in pool.imap_unordered(_alone, jobs):
            counts[outcome] += 1
            print(f"{name:42}{outcome:10}{' '.join(reason.split())[:300]}", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["WRONG"] + counts["CRASH"]))


if __name__ == "__main__":
    main()
