"""Wraps a few lines of PTX in a kernel and runs it, for the emulator's own tests."""

import importlib.util
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from . import ptx

HEADER = ".version 7.8\n.target sm_80\n.address_size 64\n"
_used = []  # the kernels that ran since ptxas last looked


def kernel(body, directives=""):
    """%x0 to %x3 point to arrays. %t is the thread's index in its block, and %i in the grid."""
    loads = "".join(f"ld.param.u64 %x{index}, [x{index}]; " for index in range(4))
    return f""".visible .entry test(.param .u64 x0, .param .u64 x1, .param .u64 x2, .param .u64 x3) {directives} {{
        .reg .pred %p<8>; .reg .b16 %h<8>; .reg .b32 %r<24>, %t, %i; .reg .b64 %d<8>, %x<4>; {loads}
        mov.u32 %r0, %tid.y; mov.u32 %r1, %ntid.x; mov.u32 %r2, %tid.x; mad.lo.u32 %t, %r0, %r1, %r2;
        mov.u32 %r0, %ctaid.x; mad.lo.u32 %i, %r0, %r1, %t;
        {body}
        ret;
    }}\n"""


def launch(body, *arrays, block=(1, 1, 1), grid=(1, 1, 1), shared_bytes=0, seed=0, variables="", optimized=False):
    """Returns the arrays as the kernel left them."""
    text = kernel(body)
    function, memory = ptx.load(HEADER + variables + text)["test"], ptx.Memory()
    function.count_time(1e9 * optimized)
    _used.append((variables, text))
    addresses = [memory.allocate(array.nbytes) for array in arrays]
    views = [memory.view(at, a.nbytes).view(a.dtype).reshape(a.shape) for at, a in zip(addresses, arrays, strict=True)]
    for view, array in zip(views, arrays, strict=True):
        view[:] = array
    parameters = [struct.pack("q", address) for address in [*addresses, 0, 0, 0, 0][:4]]
    ptx.run([function.prepare(grid, block, shared_bytes, parameters)], memory, seed)
    return views


def each_thread(body, block=(16, 2, 1), **options):
    """Returns each thread's %r0."""
    store = "mad.wide.u32 %d0, %i, 4, %x0; st.global.b32 [%d0], %r0;"
    return launch(body + store, np.zeros(np.prod(block), np.uint32), block=block, **options)[0]


@pytest.fixture(scope="module", autouse=True)
def ptxas_accepts_the_kernels(tmp_path_factory):
    """So no test rests on PTX that only the emulator takes. It is one call for a whole file."""
    if sys.platform != "linux":
        pytest.skip("the emulator needs Linux")
    yield
    variables, kernels = (dict.fromkeys(each[part] for each in _used) for part in (0, 1))
    _used.clear()
    try:
        ptxas = Path(importlib.util.find_spec("nvidia.cuda_nvcc").submodule_search_locations[0], "bin", "ptxas")
    except (ImportError, AttributeError):
        return
    source = tmp_path_factory.mktemp("ptx") / "tests.ptx"
    renamed = [text.replace("test(", f"test{index}(") for index, text in enumerate(kernels)]
    source.write_text("".join([HEADER, *variables, *renamed]))
    # A virtual architecture checks the text and builds no code.
    result = subprocess.run([ptxas, "-arch=compute_80", source], capture_output=True, text=True, cwd=source.parent)
    assert result.returncode == 0, result.stderr
