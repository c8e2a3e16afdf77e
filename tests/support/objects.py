"""Object files for other systems: making them, and reading their symbols and instructions."""

import os
import subprocess
import sys
from pathlib import Path

import lief

from sametoken.kernels.language.cpu.threads import YIELD_SYMBOL

ROOT = Path(__file__).parents[2]


def cross_compile(folder, triple, cpu, features, *flags, **environment):
    """The arguments are those of `cross_compile.py`."""
    command = [sys.executable, "-m", "tests.support.cross_compile", *flags, "--", folder, triple, cpu, features]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def symbols(code):
    """The names that an ELF or Mach-O object defines, and those that it needs, without Mach-O's underscore."""
    binary = lief.parse(code)
    if isinstance(binary, lief.MachO.Binary):
        found = [(each.name.removeprefix("_"), each.numberof_sections) for each in binary.symbols]
    else:
        found = [(each.name, each.shndx) for each in binary.symbols if each.name]
    return {name for name, section in found if section}, {name for name, section in found if not section}


def instructions(code):
    binary = lief.parse(code)
    return bytes(binary.get_section(".text").content)


def assert_all_kernels_link(folder):
    """Each defines its entry, and needs nothing but what the compiler's own linker supplies."""
    outside, names = {}, [path.stem for path in folder.glob("*.o")]  # the host's kernels may be others
    assert "lead" in names
    for name in names:
        defined, needed = symbols((folder / f"{name}.o").read_bytes())
        assert f"sametoken_{name}" in defined
        if needed - {YIELD_SYMBOL}:
            outside[name] = sorted(needed)
    assert not outside, f"{folder.name}: {outside}"
