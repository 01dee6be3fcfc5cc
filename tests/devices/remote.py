"""Run a function in a process that has an emulated device: torch has room for only one, and never gives it back.

The processes are forked from one that has done the imports, so each starts in a fraction of a second.
"""

import concurrent.futures
import contextlib
import functools
import importlib
import multiprocessing
import traceback

import pytest

_PRELOAD = [
    "accelshim.api.enable",
    "accelshim.testing.stand_ins",
    "accelshim.compiler.aten",
    "accelshim.compiler.capture.dynamo",
    "accelshim.compiler.lowering",
    "accelshim.compiler.passes",
    "diffusers.pipelines.pixart_alpha.pipeline_pixart_sigma",
    "diffusers.pipelines.stable_diffusion_xl.pipeline_stable_diffusion_xl",
    "pytest",
]


class _Process:
    def __init__(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOAD)
        self.pool = concurrent.futures.ProcessPoolExecutor(1, mp_context=context)

    def run(self, module, function, keywords):
        if failure := self.pool.submit(_call, module, function, keywords).result():
            pytest.fail(failure, pytrace=False)

    def close(self):
        self.pool.shutdown()


@functools.cache
def _shared_process(device):
    return _Process()


def _call(module, function, keywords):
    from accelshim.testing import emulate
    from accelshim.testing.stand_ins import mindie

    mindie.REFUSED_TORCH = "99.0"  # so that its contract is tested on every torch that we support
    try:
        if "device" in keywords:
            keywords["device"] = emulate(keywords["device"])
        getattr(importlib.import_module(module), function).__wrapped__(**keywords)
    except BaseException as error:
        # Assertions are not rewritten here, so the test's variables stand in for the explanation.
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_globals["__name__"] == module]
        variables = frames[-1].f_locals if frames else {}
        return traceback.format_exc() + "\n".join(f"{name} = {value!r:.200}" for name, value in variables.items())
    return None


def on(*devices, alone=False):
    """Run a test once for each of `devices`, which it gets as `device`, an `Emulation`.

    Tests share one process for each device. One that leaves a mark on its process takes `alone=True`; with no devices,
    that is all that it gets.
    """

    def decorate(test):
        @functools.wraps(test)
        def remotely(**keywords):
            if alone:
                with contextlib.closing(_Process()) as process:
                    process.run(test.__module__, test.__name__, keywords)
            else:
                _shared_process(keywords["device"]).run(test.__module__, test.__name__, keywords)

        return pytest.mark.parametrize("device", devices)(remotely) if devices else remotely

    return decorate
