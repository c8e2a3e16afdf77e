"""Whole models on matrix instructions, where AMX may be used, and what a CPU without them can check."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from sametoken.kernels.cpu import mma_matmul
from sametoken.kernels.language.cpu.target import FEATURES, IS_X86
from tests.support.objects import ROOT
from tests.test_portability import EXPECTED, arguments_for, folders  # noqa: F401 (fixtures)

XEON = {"NUMBA_CPU_NAME": "sapphirerapids", "NUMBA_CPU_FEATURES": "+avx512f,+amx-tile,+amx-int8"}
PRODUCT_TESTS = Path(__file__).with_name("test_mma_matmul.py")
on_x86_linux = pytest.mark.skipif(not IS_X86 or sys.platform != "linux", reason="AMX is used on x86-64 Linux only")

WITH_A_SMALL_SIGNAL_STACK = """
import ctypes
from sametoken.kernels import layouts
from sametoken.kernels.cpu import integer_matmul
from sametoken.kernels.language.cpu import amx
stack = ctypes.create_string_buffer(8192)
assert not ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None)
print(amx.IS_TARGETED, *(each.kernel.name() for each in integer_matmul.integer_methods(layouts.BY_BITS[8])))
"""
COMPILE_FOR_EACH_LAYOUT = """
from sametoken.kernels.language.cpu import amx
from tests.support.all_kernels import cpu_kernels
from tests.support.objects import symbols
amx.request_permission = lambda: True
for name, (kernel, _) in cpu_kernels().items():
    if name.startswith("amx_"):
        print(name, *symbols(kernel.object_code())[1])
"""


def run_python(*arguments, **environment):
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.skipif(not mma_matmul.is_available(), reason="needs AMX or i8mm")
def test_models_give_the_recorded_bits_on_the_matrix_instruction(folders):  # noqa: F811
    assert run_python("-m", "tests.support.mma_digest", *folders).strip() == EXPECTED


@on_x86_linux
def test_amx_is_no_candidate_if_linux_refuses_it():
    """It refuses on a CPU without AMX, and on one with AMX because of the stack."""
    assert run_python("-c", WITH_A_SMALL_SIGNAL_STACK, **XEON).split() == ["True", "integer_matmul_int8"]


@on_x86_linux
@pytest.mark.cross_compile
def test_the_amx_kernels_need_no_outside_symbol(tmp_path):
    names = run_python("-c", COMPILE_FOR_EACH_LAYOUT, **XEON, SAMETOKEN_CACHE_DIR=str(tmp_path)).split()
    assert "amx_matmul_Q6_K" in names
    assert [name for name in names if not name.startswith("amx_")] == []


@pytest.mark.cross_compile
@pytest.mark.parametrize("instructions", ["amx", "i8mm"])
def test_a_kernel_gives_the_ordinary_bits_on_a_model_of_its_instruction(instructions, tmp_path):
    if instructions == "amx" and "avx512f" not in FEATURES:
        pytest.skip("that kernel has the tiles of AVX-512")
    arguments = (instructions, "--noconftest", "-q", PRODUCT_TESTS)
    summary = run_python("-m", "tests.support.mma_models", *arguments, SAMETOKEN_CACHE_DIR=str(tmp_path))
    assert "skipped" not in summary
