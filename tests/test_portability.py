"""The same bits on other CPUs, in another floating-point mode, and as when they were recorded."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sametoken.backends.cpu.simd.target import CPU_FEATURES
from sametoken.backends.interface import NUMERICS_VERSION
from tests.support.checkpoints import edit_tensors

# When a change alters a bit, raise NUMERICS_VERSION and add its digest. Never edit one that is here.
DIGESTS = {1: "56b712e03e9b5c90 a30fee310be6bebf 35542ccb5cf00812"}


@pytest.fixture(scope="module")
def folders(checkpoint, tmp_path_factory):
    """Every weight type, and a model whose result hangs on subnormal numbers."""
    subnormal = shutil.copytree(checkpoint("llama-tied-biased"), tmp_path_factory.mktemp("subnormal") / "model")

    def shrink_values(tensors):
        for name in ("v_proj.weight", "v_proj.bias"):
            tensors[f"model.layers.0.self_attn.{name}"] *= 2.0**-127
        tensors["model.layers.0.self_attn.o_proj.weight"] *= 2.0**127

    edit_tensors(subnormal, shrink_values)
    return [subnormal, *map(checkpoint, ("llama", "llama3", "mistral", "gpt2", "gpt2-options"))]


def digest(folders, *flags, **environment):
    command = [sys.executable, "-P", Path(__file__).parent / "support" / "digest.py", *folders, *flags]
    result = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_outputs_are_those_recorded_for_this_numerics_version(folders):
    assert digest(folders) == DIGESTS[NUMERICS_VERSION]


def test_a_cpu_without_vector_extensions_gives_the_same_bits(folders):
    assert digest(folders, NUMBA_CPU_NAME="generic") == DIGESTS[NUMERICS_VERSION]


@pytest.mark.skipif("+avx512f" not in CPU_FEATURES, reason="needs a CPU that runs AVX2 code but would not choose it")
def test_avx2_gives_the_same_bits(folders):
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    assert digest(folders, **avx2) == DIGESTS[NUMERICS_VERSION]


def test_flush_to_zero_changes_no_bit(folders):
    assert digest(folders, "--flush-to-zero") == DIGESTS[NUMERICS_VERSION]
