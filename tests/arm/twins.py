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

folder = Path(__file__).parents[1] / "backends/cpu"
files = [str(folder / name) for name in ("test_kernels.py", "test_gguf_matmul.py", "test_attention_sharing.py")]
files += [str(folder / name) for name in ("test_mma_matmul.py", "test_codebook_matmul.py", "test_scaled_blocks.py")]
candidates = f"{folder}/test_candidates.py::test_every_candidate_gives_the_same_bits_for_any_number_of_rows"
files += [f"{candidates}[{kind}]" for kind in ("twelve_bits", "Q4_K")]
files.append(f"{folder}/test_sampler.py::test_threads_that_share_a_row_give_the_bits_of_one")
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
