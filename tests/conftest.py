import gc
import logging
import os
import tempfile
from pathlib import Path

import hypothesis
import pytest

# One cache for the whole run, so that the kernel library is built once. A test that counts builds passes its own.
if not os.environ.get("ACCELSHIM_TEST_CACHE_DIR"):
    _cache = tempfile.TemporaryDirectory(prefix="accelshim-tests-")
    os.environ["ACCELSHIM_TEST_CACHE_DIR"] = _cache.name
for name in [name for name in os.environ if name.startswith("ACCELSHIM_") and name != "ACCELSHIM_TEST_CACHE_DIR"]:
    del os.environ[name]
os.environ["ACCELSHIM_CACHE_DIR"] = os.environ["ACCELSHIM_TEST_CACHE_DIR"]

# Tracing allocates heavily, and at the default thresholds the collector takes about a tenth of a run.
gc.set_threshold(50_000, 20, 10)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    slow = set(Path(__file__).with_name("slow.txt").read_text(encoding="utf-8").splitlines())
    for item in items:
        if item.nodeid in slow:
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # the imported libraries live to the end, so no collection needs to walk them
    # pytest adds a handler to each logger that does not propagate. torch would then record a stack for each symbol.
    logging.getLogger("torch.__trace").propagate = True
