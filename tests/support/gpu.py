"""The `gpu` fixture: a real GPU if there is one, and otherwise the emulator in its place.

The emulated GPU is found only in tests that use the fixture or have the mark `gpu`. SAMETOKEN_EMULATE=1 chooses it even
where there is a real one. A child process needs its own call of `tests.emulator.install()`.
"""

import functools
import gc
import os
import shutil
import subprocess
import sys

import pytest

from tests.emulator import install

# It runs in a child, since a process that has loaded the real driver cannot load the stand-in.
_PROBE = """
import ctypes, sys
driver, count = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"), ctypes.c_int()
sys.exit(driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value)
"""


def on_gpu(*values):
    return pytest.param(*values, marks=[pytest.mark.gpu, pytest.mark.slow_cuda])


@functools.cache
def has_real_gpu():
    if os.environ.get("SAMETOKEN_EMULATE") == "1":
        return False
    return subprocess.run([sys.executable, "-ISc", _PROBE], capture_output=True).returncode == 0


@functools.cache
def _missing():
    """What the GPU's tests need and this machine lacks."""
    try:
        import cuda.bindings  # noqa: F401
    except ImportError:
        return "cuda-bindings"
    if not has_real_gpu() and not (sys.platform == "linux" and shutil.which("cc")):
        return "a GPU, or Linux and a C compiler for the emulator"
    return None


def _stand_in():
    return None if _missing() or has_real_gpu() else install()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests():
    """The stand-in must be in place before an import or a test looks for the driver."""
    if stand_in := _stand_in():
        stand_in.is_visible = False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.gpu)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """It runs before fixtures of any scope, so those that use `gpu` find it too."""
    wants_gpu = item.get_closest_marker("gpu") is not None
    if wants_gpu and _missing():
        pytest.skip(f"it needs {_missing()}")
    if stand_in := _stand_in():
        stand_in.is_visible = wants_gpu


@pytest.fixture(autouse=True)
def no_hidden_gpu_faults():
    """A fault fails its own test, waited for or not, and no later one. A test that expects one calls `recover`."""
    yield
    if (stand_in := _stand_in()) and (faults := stand_in.recover()):
        pytest.fail("\n".join(faults), pytrace=False)


@pytest.fixture(scope="session")
def gpu():
    if _missing():
        pytest.skip(f"it needs {_missing()}")
    return "cuda"


@pytest.fixture
def emulator(gpu):
    """The stand-in for the driver, with its counts at zero. tests/emulator/driver_core.py has its controls."""
    if has_real_gpu():
        pytest.skip("it needs the emulator, which SAMETOKEN_EMULATE=1 chooses")
    gc.collect()  # freeing an earlier test's arrays waits for the GPU, which this test would count
    install().reset_counts()
    return install()


@pytest.fixture
def unchecked_gpu(gpu, monkeypatch):
    """Models load without the check against the CPU, which takes the emulator longer than most tests do."""
    if not has_real_gpu():
        monkeypatch.setattr("sametoken.engine.self_check.check", lambda *_: None)
    return gpu
