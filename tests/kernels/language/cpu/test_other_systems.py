"""Every kernel compiles for systems that these tests do not run on, into an object that needs no outside symbol.

The compiler checks the IR itself, but LLVM adds calls after that: to memset, to stack probes, to atomics' helpers.
"""

import llvmlite.binding as llvm
import pytest

from tests.support.all_kernels import cpu_kernels
from tests.support.objects import assert_all_kernels_link, cross_compile, symbols

LINUX, MACOS = "aarch64-unknown-linux-gnu", "arm64-apple-darwin23.0.0"
WINDOWS = "x86_64-pc-windows-msvc-elf"  # llvmlite asks for ELF there, since its linker reads nothing else

FILLS_MEMORY = """
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
define void @fill(ptr %target, i64 %size) {
  call void @llvm.memset.p0.i64(ptr %target, i8 1, i64 %size, i1 false)
  ret void
}
"""


@pytest.mark.cross_compile
def test_every_kernel_links_on_arm_under_linux_and_macos(tmp_path):
    cross_compile(tmp_path, LINUX, "neoverse-n1", "+dotprod,+i8mm", "--also", MACOS, "apple-m2")
    assert (tmp_path / MACOS / "i8mm_matmul_Q6_K.o").exists()
    assert_all_kernels_link(tmp_path / LINUX)
    assert_all_kernels_link(tmp_path / MACOS)


@pytest.mark.cross_compile
def test_every_kernel_links_on_windows(tmp_path):
    cross_compile(tmp_path, WINDOWS, "haswell", "+avx2,+fma,+f16c")
    assert_all_kernels_link(tmp_path / WINDOWS)


@pytest.mark.parametrize("triple", [LINUX, MACOS, WINDOWS])
def test_a_call_that_only_the_object_has_is_seen(triple):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine, module = llvm.Target.from_triple(triple).create_target_machine(), llvm.parse_assembly(FILLS_MEMORY)
    module.triple, module.data_layout = triple, str(machine.target_data)
    defined, needed = symbols(machine.emit_object(module))
    assert ("fill" in defined, needed) == (True, {"memset"})


def test_kernels_are_found_in_modules_tables_and_factories_for_each_type():
    expected = {"lead", "integer_matmul_int4", "integer_matmul_Q6_K", "embed_MXFP4", "matmul_bfloat16", "attend_int8"}
    assert expected <= set(cpu_kernels())
