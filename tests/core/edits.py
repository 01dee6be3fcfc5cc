"""A seeded generator of edits to a model's code, checked against eager within one process and across two.

    python -m tests.core.edits [--count 1000] [--seed 1]

The first process runs each case, and then changes it while it runs. The second shares its cache. It runs each case as
it was, which must need no trace, and then as edited. Most cases have no source file, which would give every edit away.
"""

import argparse
import contextlib
import importlib
import random
import re
import sys
import tempfile
import types
from pathlib import Path

import diffusers
import torch

from accelshim import enable_accel
from tests.core.edit_kinds import KINDS, OWNERS, PLACES, UNTRACEABLE
from tests.core.twins import finish, report, start
from tests.other_target import OTHER_TARGET

FIRST, SECOND = "2.0", "3.5"
SOURCE = """
import abc, collections, contextlib, dataclasses, enum, functools, inspect, os, sys, types, typing, torch
{kind}
{owner}
class Block(torch.nn.Module):
 def __init__(self):
  super().__init__()
  self.layer = torch.nn.Linear(4, 4)
  {construct}
  self.set_up()
 def set_up(self): pass
{place}
"""


class Host(diffusers.ModelMixin):
    """Each of the blocks is a region."""

    def __init__(self, *blocks):
        super().__init__()
        self.blocks = torch.nn.ModuleDict({f"b{index}": block for index, block in enumerate(blocks)})

    def forward(self, *args):
        return [block(*args) for block in self.blocks.values()]


def draw(count, seed):
    """Every kind has its turn before any has a second."""
    rng = random.Random(seed)
    kinds = [kind for _ in range(0, count, len(KINDS)) for kind in rng.sample(list(KINDS), len(KINDS))][:count]
    cases = [(kind, rng.choice(list(OWNERS)), rng.choice(list(PLACES)), rng.random() < 0.15) for kind in kinds]
    return [case for case in cases if case[0] not in UNTRACEABLE]


def load(name, case, value, folder):
    kind, (owner, construct, reach), place = KINDS[case[0]], OWNERS[case[1]], PLACES[case[2]]
    place = place.replace("BODY", f"o = {reach}; return {kind.use}")
    source = SOURCE.format(kind=kind.source, owner=owner, construct=construct, place=place).replace("NEW", kind.new)
    source = re.sub(r"\bV\b", value, source).replace("NAME", name.upper())
    if case[3]:
        Path(folder, f"{name}.py").write_text(source)
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module(name)
    module = sys.modules[name] = types.ModuleType(name)
    exec(compile(source, f"<{name}>", "exec"), vars(module))
    return module


@torch.no_grad()
def agree(model, calls=1):
    """Returns eager's output for the first block."""
    x = torch.linspace(-1, 1, 4)
    for _ in range(calls):
        expected = [block.forward(x) for block in model.blocks.values()]
        torch.testing.assert_close(model(x), expected)
    assert report(model)["eager_calls"] == 0 < report(model)["compiled_calls"]
    return expected[0]


def enabled(folder, *modules):
    torch.manual_seed(0)
    model = Host(*(module.Block() for module in modules))
    return enable_accel(
        model, strict=True, cache_dir=Path(folder, modules[0].__name__), **{"target": "torch", **OTHER_TARGET}
    )


def first_process(name, case, folder):
    module = load(name, case, FIRST, folder)
    agree(model := enabled(folder, module), calls=5)  # by then a watch has taken the guards over
    exec(re.sub(r"\bW\b", SECOND, KINDS[case[0]].change).replace("NAME", name.upper()), vars(module))
    with changes_kept_out_of(Path(folder, name)):
        agree(model)


@contextlib.contextmanager
def changes_kept_out_of(cache):
    before = {path: path.read_bytes() for path in cache.glob("traces-*.entry")}
    yield
    for path, data in before.items():
        path.write_bytes(data)


def second_process(name, case, folder):
    before = agree(model := enabled(folder, module := load(name, case, FIRST, folder)))
    assert not (KINDS[case[0]].warm and report(model)["traces"]), f"no warm start: {report(model)['notes']}"
    after = agree(enabled(folder, edited := load(name, case, SECOND, folder)))
    assert not torch.allclose(before, after), "the edit proves nothing"
    if not case[3]:  # the old and the new code side by side, under one name
        agree(enabled(folder, edited, module))


def run(stage, count, seed, folder):
    """The cases that fail in this process."""
    sys.path.insert(0, folder)
    sys.dont_write_bytecode = True
    failures = []
    for index, case in enumerate(draw(count, seed)):
        try:
            (first_process, second_process)[stage](f"case{index}", case, folder)
        except Exception as error:
            failures.append(
                f"process {stage + 1}, {case}: {type(error).__name__}: {' '.join(str(error).split())[:400]}"
            )
        torch.use_deterministic_algorithms(False)
    return failures


def failures(count, seed):
    with tempfile.TemporaryDirectory() as folder:
        code = "from tests.core import edits; print(json.dumps(edits.run({}, {}, {}, {!r})))"
        stages = (start(code.format(stage, count, seed, folder), PYTHONHASHSEED=stage) for stage in (0, 1))
        return [line for process in stages for line in finish(process, timeout=60 + 10 * count)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    found = failures(options.count, options.seed)
    print(*found, f"{len(found)} failures in {options.count} edits", sep="\n")
    sys.exit(bool(found))
