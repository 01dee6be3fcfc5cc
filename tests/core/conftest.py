import os
import shutil

import pytest

from accelshim import enable_accel
from accelshim.store.cache import default_folder
from tests.core.twins import pixart, step


@pytest.fixture(scope="session")
def _kernels():
    step(enable_accel(pixart(), strict=True))
    return [max(default_folder().glob(f"{kind}-*.entry"), key=os.path.getmtime) for kind in ("kernels", "toolchain")]


@pytest.fixture
def cache_with_kernels(_kernels, tmp_path):
    """A cache that holds no trace and no program. Building the kernel library again would only cost time."""
    (folder := tmp_path / "cache").mkdir()
    for path in _kernels:
        shutil.copy(path, folder)
    return folder
