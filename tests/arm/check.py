"""`make test-arm`: on Arm, with and without each integer extension, every kernel runs and gives the recorded bits.

Elsewhere it runs under the QEMU that `setup.sh` has put in `.arm`. Numba is slow there, so this machine compiles the
kernels into the code cache that the emulated process reads. With ARM_COMPILE=emulated, that process compiles them all.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sametoken.kernels.code_cache import _CHECKSUM_BYTES
from sametoken.kernels.language.cpu.target import CPU_FEATURES, IS_ARM
from tests.support.objects import ROOT, assert_all_kernels_link, cross_compile, instructions
from tests.test_portability import EXPECTED, arguments_for, folders  # noqa: F401 (fixtures)

HERE, SETUP = Path(__file__).parent, ROOT / ".arm"
ALWAYS_COMPILED_THERE = ("lead", "add")
# The extensions, what QEMU emulates, and what LLVM is told. No name implies i8mm, so the system must report it.
CPUS = {
    "i8mm": ({"+dotprod", "+i8mm"}, "max,sve=off,pauth=off", "cortex-a72"),
    "dotprod": ({"+dotprod"}, "neoverse-n1", "neoverse-n1"),
    "plain": (set(), "cortex-a72", "cortex-a72"),
}
DESCRIBE = """
import json, sys
from sametoken.kernels.language.cpu import target
from tests.support.all_kernels import cpu_kernels
print(json.dumps([target.TRIPLE, target.CPU_NAME, target.CPU_FEATURES, sys.version_info[:2], list(cpu_kernels())]))
"""


def extensions_in(features):
    return CPUS["i8mm"][0] & set(features.split(","))


class ArmPython:
    def __init__(self, kind, cache):
        extensions, emulated, cpu = CPUS[kind]
        self.cache, paths = cache, [ROOT / "src", ROOT]
        if IS_ARM:
            self._command = [sys.executable]
            lesser = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ",".join(["+neon", *extensions])}
            cpu_settings = {} if extensions == extensions_in(CPU_FEATURES) else lesser
        else:
            root = SETUP / "root"
            self._command = [SETUP / "qemu-aarch64", "-cpu", emulated, "-L", root, root / "usr/bin/python3", "-s"]
            cpu_settings = {"NUMBA_CPU_NAME": cpu}  # LLVM would read the host's /proc/cpuinfo
            paths.append(SETUP / "site")
        places = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "SAMETOKEN_CACHE_DIR": str(cache)}
        self._environment = os.environ | cpu_settings | places

    def run(self, *arguments):
        command = [*self._command, "-P", *arguments]
        result = subprocess.run(command, cwd=ROOT, env=self._environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def watch(self, report, script, *arguments):
        """What it prints, and for each kernel that it loaded, whether that was called."""
        return self.run(HERE / "watch.py", report, script, *arguments), json.loads(report.read_text())

    def cached_files(self, name):
        return sorted(self.cache.glob(f"kernels/*/{name}"))


@pytest.mark.parametrize("kind", CPUS)
def test_every_kernel_runs_and_gives_the_recorded_bits(kind, folders, tmp_path):  # noqa: F811
    if IS_ARM and (missing := CPUS[kind][0] - extensions_in(CPU_FEATURES)):
        pytest.skip(f"this CPU lacks {sorted(missing)}")
    arm = ArmPython(kind, tmp_path / "cache")
    triple, cpu, features, version, names = json.loads(arm.run("-c", DESCRIBE))
    assert triple.startswith(("aarch64", "arm64"))
    assert extensions_in(features) == CPUS[kind][0]

    is_cross_compiled = not IS_ARM and os.environ.get("ARM_COMPILE") != "emulated"
    if is_cross_compiled:
        cross_compile(tmp_path, triple, cpu, features, "--cached", SAMETOKEN_CACHE_DIR=str(arm.cache))
        assert_all_kernels_link(tmp_path / triple)
        for name in ALWAYS_COMPILED_THERE:
            arm.cached_files(name)[0].unlink()

    digest, digested, loaded = ROOT / "tests/support/digest.py", set(), set()
    runs = [(digest,), (digest, "--candidates"), *[(digest.with_name("mma_digest.py"),)] * (kind == "i8mm")]
    for script in runs:
        digests, kernels = arm.watch(tmp_path / "digests.json", *script, *folders)
        assert digests == EXPECTED, script
        digested, loaded = digested | {name for name in kernels if kernels[name]}, loaded | set(kernels)
    assert {name for name in names if name.startswith("i8mm_")} <= digested
    summary, in_twins = arm.watch(tmp_path / "twins.json", HERE / "twins.py")

    called = {name for name in in_twins if in_twins[name]}
    print(f"{kind}: {len(digested)} kernels gave the digests. Only in twins.py: {sorted(called - digested)}\n{summary}")
    assert sorted(set(names) - digested - called) == [], "these kernels never ran"
    assert sorted({*loaded, *in_twins} - set(names)) == [], "cpu_kernels() does not find these"

    if is_cross_compiled and tuple(version) == sys.version_info[:2]:  # Numba starts from bytecode
        for name in ALWAYS_COMPILED_THERE:
            (stored,) = arm.cached_files(name)
            there, here = stored.read_bytes()[_CHECKSUM_BYTES:], (tmp_path / triple / f"{name}.o").read_bytes()
            assert instructions(there) == instructions(here), f"{name} is not cross-compiled as Arm compiles it"
