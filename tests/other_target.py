"""`make never-stale TARGET=inductor` runs the tests of changes on another target than the one that they name."""

import os

OTHER_TARGET = {"target": os.environ["TESTED_TARGET"]} if "TESTED_TARGET" in os.environ else {}
