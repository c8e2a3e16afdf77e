"""Systems that charge for memory when it is mapped, and not when it is touched."""

import subprocess
import sys

import pytest

from sametoken.backends.cpu import memory
from sametoken.backends.cpu.backend import CpuBackend
from tests.support.checkpoints import edit_json

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it sets Linux's limits")

UNDER_A_LIMIT = """
import resource, sys, psutil
from sametoken import LLM, SamplingParams

def generate(**options):
    with LLM(sys.argv[1], threads=1, **options) as llm:
        return llm.generate([[5, 6, 7]], SamplingParams(max_tokens=4))[0].token_ids

expected = generate()
limit = getattr(psutil.Process().memory_info(), sys.argv[3]) + 1_500_000_000
resource.setrlimit(getattr(resource, sys.argv[2]), (limit, limit))
assert generate(max_num_seqs=256) == expected
"""


@pytest.mark.parametrize("limit", [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_the_default_cache_fits_under_a_limit_on_the_address_space_or_the_data(folder, limit):
    edit_json(folder / "config.json", max_position_embeddings=1 << 17)
    result = subprocess.run([sys.executable, "-c", UNDER_A_LIMIT, folder, *limit], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("mode", "is_limited"), [("0", False), ("1", False), ("2", True)])
def test_without_overcommit_only_uncommitted_memory_is_available(tmp_path, monkeypatch, mode, is_limited):
    (tmp_path / "sys/vm").mkdir(parents=True)
    (tmp_path / "sys/vm/overcommit_memory").write_text(f"{mode}\n")
    (tmp_path / "meminfo").write_text("MemTotal: 9000 kB\nCommitLimit:    5000 kB\nCommitted_AS:   3000 kB\n")
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    assert (CpuBackend(1).available_bytes() == 2000 * 1024) == is_limited
