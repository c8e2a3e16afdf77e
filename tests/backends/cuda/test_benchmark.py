"""`benchmarks/gpu.py` at a tiny size, with transformers on the CPU. Its times mean nothing here."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import gpu as benchmark

TINY = benchmark.Sizes(64, 1, 4, 256, num_tokens=16, batch_sizes=(1, 8), ragged_tokens=(1, 40), cache_tokens=512)


@pytest.mark.slow_cuda
def test_the_race_compares_every_output_and_its_drafts_are_accepted(unchecked_gpu, capsys):
    benchmark.run(TINY, unchecked_gpu, "cpu", repeats=1)
    printed = capsys.readouterr().out
    for bar, count in (("the CPU's bits", 2), ("all as alone", 4), ("the same", 4)):
        assert printed.count(f"[bar: {bar}, met]") == count, printed
    assert printed.count("[bar: 70%") == printed.count("[bar: 1.5x") == 2
    counts = [tuple(map(int, each)) for each in re.findall(r"(\d+) of (\d+) tokens accepted", printed)]
    assert len(counts) == 4
    assert 0 < sum(accepted for accepted, _ in counts) < sum(drafted for _, drafted in counts), printed


@pytest.mark.slow_cuda
def test_make_gpu_fails_without_a_gpu_and_does_not_emulate_one():
    command = ["make", "gpu", f"GPU_PYTHON={sys.executable}"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "SAMETOKEN_EMULATE": "1"}
    result = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    assert "device='cpu'" in result.stderr
    assert "pytest" not in result.stdout
