import importlib.util

import pytest

from tools import cuda_driver as driver
from uopc.runtime.cuda import nvrtc

collect_ignore = ["device"]  # It needs a driver, and runs only when it is named.


@pytest.fixture(scope="session")
def stand_in():
    """Runs Python source in a process that has the real pycuda on the stand-in driver."""
    if importlib.util.find_spec("pycuda") is None:
        pytest.skip("needs pycuda: python tools/build_pycuda.py")
    if not any(map(nvrtc.installed, nvrtc.OLDEST_DRIVERS)):
        pytest.skip("needs nvidia-cuda-nvrtc")
    return driver.run
