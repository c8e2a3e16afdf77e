"""NVIDIA's assembler takes every kernel, for each generation of GPUs, and keeps its values in registers."""

import importlib.metadata
import re
import subprocess
import sys

import pytest

from tests.support.all_kernels import gpu_kernels

KERNELS = gpu_kernels()
ARCHITECTURES = ("sm_80", "sm_89", "sm_90", "sm_120")
QUICK = ("matmul_bfloat16_64x64", "mma_Q4_K_16x32", "normalize")

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the dev extra has ptxas only for Linux")


def local_bytes(ptx, architecture, folder):
    """What a thread keeps outside its registers, which includes all that it spills."""
    ptxas = importlib.metadata.distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc/bin/ptxas")
    (source := folder / "kernel.ptx").write_text(ptx)
    command = [ptxas, "--verbose", "--warning-as-error", f"--gpu-name={architecture}", source, "-o", folder / "cubin"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (found,) = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", result.stderr)
    return max(map(int, found))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow_cuda) for name in sorted({*KERNELS, *QUICK})],
)
def test_a_kernel_assembles_with_no_spill_and_no_local_memory(name, tmp_path):
    kernel, dtype = KERNELS[name]
    ptx, _ = kernel.ptx(dtype)
    assert ".local" not in ptx
    assert {each: local_bytes(ptx, each, tmp_path) for each in ARCHITECTURES} == dict.fromkeys(ARCHITECTURES, 0)


def test_a_spill_is_seen(tmp_path):
    ptx, _ = KERNELS["matmul_bfloat16_64x64"][0].ptx()
    assert local_bytes(ptx.replace("\n)\n", "\n)\n.maxnreg 32\n", 1), "sm_80", tmp_path) > 0
