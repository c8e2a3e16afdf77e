"""Triton's real compiler, which needs no GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}  # sm_86 and sm_89 get the code of sm_80, and have less than it


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.cross_compile
def test_every_kernel_compiles_and_no_option_changes_its_code(capability, tmp_path):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(capability)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    kernels, sources = report["kernels"], (ROOT / "src/sametoken/backends/cuda/kernels").glob("*.py")
    written = {
        name for path in sources for name in re.findall(r"^def ([a-z]\w+)\(.*?\) -> (?:None)", _flat(path), re.M)
    }
    assert {each["name"] for each in kernels} == written
    assert all(each["code"] and each["shared"] <= SHARED_BYTES[capability] for each in kernels)
    assert report["counts"] == [len(kernels)] * 3
    # The two products of the log-mel features are the only ones in float32.
    assert [each["name"] for each in kernels if each["name"] in ("matmul", "attend") and not each["mma"]] == 2 * [
        "matmul"
    ]


def _flat(path):
    """With each signature on one line."""
    return re.sub(r"\n(?= |\))", " ", path.read_text())
