"""Runs the probes, which have no output to digest, and the tests that set kernels beside their NumPy twins."""

import sys
from pathlib import Path

import numpy as np
import pytest

from sametoken.backends.cpu import limits
from sametoken.backends.cpu.backend import CpuBackend
from sametoken.backends.cpu.memory import Arena
from sametoken.backends.cpu.thread_pool import ThreadPool
from sametoken.backends.matrices.twelve_bits import TwelveBitMatrix
from sametoken.utils.floats import BFLOAT16

limits._NUM_FLOATS, limits._NUM_ROUNDS = 1 << 18, 10
assert all(each > 0 for each in CpuBackend(1).measure_limits() if each is not None)

# The tests of twelve bits need torch, which is not installed here.
values, pool = np.random.default_rng(0).standard_normal((64, 256)).astype(BFLOAT16), ThreadPool(1)
assert TwelveBitMatrix.pack([values], None, pool, Arena(), None).unpack(slice(None), pool).tobytes() == values.tobytes()

kernels, backend = (Path(__file__).parents[1] / name for name in ("kernels", "backends/cpu"))
names = ("gguf_matmul", "attention_sharing", "mma_matmul", "codebook_matmul")
files = [f"{kernels}/test_kernels.py", *(f"{kernels}/cpu/test_{name}.py" for name in names)]
files.append(f"{backend}/test_scaled_blocks.py")
candidates = f"{backend}/test_candidates.py::test_every_candidate_gives_the_same_bits_for_any_number_of_rows"
files += [f"{candidates}[{kind}]" for kind in ("twelve_bits", "Q4_K")]
files.append(f"{backend}/test_sampler.py::test_threads_that_share_a_row_give_the_bits_of_one")
sys.exit(
    pytest.main(
        [
            "--noconftest",
            "-q",
            "--durations=8",
            "-o",
            "addopts=--import-mode=importlib",
            "-p",
            "no:cacheprovider",
            *files,
        ]
    )
)
