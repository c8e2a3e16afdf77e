"""Memory and its checks, launch limits, and what is refused at load."""

import struct

import numpy as np
import psutil
import pytest

from . import ptx
from .ptx_support import HEADER, each_thread, kernel, launch, ptxas_accepts_the_kernels  # noqa: F401

VARIABLES = """.global .align 4 .b8 table[8] = {1, 0, 0, 0, 254, 255};
.const .align 4 .f32 one = 0f3F800000;
.extern .shared .align 16 .b8 dynamic[];
"""
SPACES = ".shared .align 4 .b8 fixed[12]; .local .align 8 .b8 depot[12];"
INCREMENT = "ld.global.u32 %r0, [%x0]; add.u32 %r0, %r0, 1; st.global.u32 [%x0], %r0;"


def run_one(body):
    return each_thread(SPACES + body, (1, 1, 1), shared_bytes=8, variables=VARIABLES)[0]


def prepared(body, address=0, directives="", grid=(1, 1, 1), block=(1, 1, 1), shared_bytes=0):
    function = ptx.load(HEADER + kernel(body, directives))["test"]
    return function.prepare(grid, block, shared_bytes, [struct.pack("q", address)] * 4)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("ld.global.nc.s16 %r0, [table+4];", 2**32 - 2),
        ("mov.u64 %d1, table; cvta.global.u64 %d1, %d1; ld.u8 %r0, [%d1+4];", 254),
        ("ld.const.f32 %r0, [one];", 0x3F80_0000),
        ("st.shared.u32 [dynamic+4], 7; cvta.shared.u64 %d1, dynamic; ld.u32 %r0, [%d1+4];", 7),
        ("cvta.local.u64 %d1, depot; st.u32 [%d1+8], 7; cvta.to.local.u64 %d1, %d1; ld.local.u32 %r0, [%d1+8];", 7),
        ("st.shared.u32 [fixed], 7; st.shared.u32 [dynamic], 8; ld.shared.u32 %r0, [fixed];", 7),
        ("mov.u64 %d1, x1; ld.param.u32 %r0, [%d1+4]; prefetch.global.L2 [%x1];", 0),
        ("atom.global.max.s32 %r1, [%x0], -1; atom.cas.b32 %r1, [%x0], 0, 5; atom.global.exch.b32 %r0, [%x0], 1;", 5),
        ("all: .branchtargets a, b; brx.idx %r1, all; a: trap; b: mov.u32 %r0, 3;", 3),
        ("ld.shared.u32 %r0, [fixed+8];", 0x7FFF_7FFF),
        ("ld.local.u32 %r0, [depot+8];", 0x7FFF_7FFF),
        ("mov.u32 %r0, %r20;", 0x7FFF_7FFF),
    ],
)
def test_each_space_holds_its_own_values_or_poison(body, expected):
    assert run_one(body) == expected


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.u8 %r0, [%x0+4];", "offset 4 of the 4 bytes"),
        ("st.global.u32 [%x0+-4], 0;", "offset -4 of the 4 bytes"),
        ("ld.global.v2.u32 {%r0, %r1}, [%x0];", "offset 0 of the 4 bytes"),
        ("ld.global.u16 %r0, [%x0+1];", "misaligned"),
        ("ld.u32 %r0, [%x1];", "address 0x0 "),
        ("add.u64 %d1, %x0, 0x40000000000; ld.global.u32 %r0, [%d1];", "no live allocation"),
        ("mov.u64 %d1, table; ld.global.u32 %r0, [%d1+8];", "offset 8 of the 8 bytes"),
        ("st.shared.u32 [dynamic+8], 0;", "offset 24.* 24 bytes of shared"),
        ("ld.shared.u32 %r0, [fixed+-4];", "offset -4"),
        ("ld.shared.v2.u32 {%r0, %r1}, [fixed+4];", "misaligned"),
        ("cvta.shared.u64 %d1, fixed; ld.global.u32 %r0, [%d1];", "out of bounds"),
        ("cvta.local.u64 %d1, depot; ld.u64 %d1, [%d1+8];", "offset 8.* 12 of local"),
        ("cp.async.ca.shared.global [dynamic], [%x0], 8;", "of the 4 bytes"),
        ("red.global.add.u32 [%x0+4], 1;", "out of bounds"),
        ("rem.u32 %r0, 1, %t;", "divides an integer by zero"),
        ("all: .branchtargets a; brx.idx %r1, all; a:", "out of range"),
        ("trap;", "trap"),
    ],
)
def test_what_hardware_would_not_run_is_a_fault(body, message):
    with pytest.raises(ptx.Fault, match=message):
        run_one(body)


def test_a_fault_names_the_kernel_line_thread_and_address():
    pattern = (
        r"test, line 9 \(`st.global.u32 \[%d0\], 0;`\), thread \(3, 0, 0\) of block \(1, 0, 0\): the address 0x\w+01c "
    )
    with pytest.raises(ptx.Fault, match=pattern):
        launch(
            "mad.wide.u32 %d0, %i, 4, %x0;\nst.global.u32 [%d0], 0;", np.zeros(7, "u4"), grid=(2, 1, 1), block=(4, 1, 1)
        )


def test_an_allocation_is_poisoned_until_written_and_unreachable_once_freed():
    memory = ptx.Memory()
    address = memory.allocate(40)
    assert (address % 256, memory.used_bytes) == (0, 40)
    assert np.isnan(memory.view(address, 40).view(np.float32)).all()
    with pytest.raises(ptx.Fault, match="not inside one allocation"):
        memory.view(address + 1, 40)
    memory.free(address)
    assert memory.used_bytes == 0
    for misuse in (
        memory.free,
        lambda at: memory.view(at, 1),
        lambda at: ptx.run([prepared(INCREMENT, at)], memory, 0),
    ):
        with pytest.raises(ptx.Fault):
            misuse(address)


def test_a_large_allocation_takes_memory_only_where_it_is_touched():
    memory, before = ptx.Memory(), psutil.Process().memory_info().rss
    last = memory.allocate(5 << 30) + (5 << 30) - 4
    ptx.run([prepared(INCREMENT, last)], memory, 0)
    assert memory.view(last, 1)[0] == 1
    assert psutil.Process().memory_info().rss - before < 1 << 30


def test_launches_reach_host_memory_while_it_is_attached():
    memory, host = ptx.Memory(), np.zeros(1, np.int32)
    address = memory.attach(host.ctypes.data, 4)
    increment = prepared(INCREMENT, address)
    ptx.run([increment] * 3, memory, 0)
    assert (host[0], increment.function.num_launches) == (3, 3)
    memory.detach(address)
    with pytest.raises(ptx.Fault):
        ptx.run([increment], memory, 0)


def test_parameters_are_laid_out_by_their_alignment():
    text = """.entry test(.param .u8 a, .param .u64 .ptr .global .align 1 b, .param .align 4 .b8 c[12]) {
        .reg .b32 %r<2>; .reg .b64 %d;
        ld.param.u8 %r0, [a]; ld.param.u64 %d, [b]; ld.param.u32 %r1, [c+8]; st.global.v2.u32 [%d], {%r0, %r1}; }"""
    function, memory = ptx.load(HEADER + text)["test"], ptx.Memory()
    parameters = [b"\5", struct.pack("q", address := memory.allocate(8)), struct.pack("3i", 1, 2, 3)]
    ptx.run([function.prepare((1, 1, 1), (1, 1, 1), 0, parameters)], memory, 0)
    assert memory.view(address, 8).view(np.int32).tolist() == [5, 3]
    with pytest.raises(ptx.Fault, match=r"parameters of \[1, 8, 12\] bytes"):
        function.prepare((1, 1, 1), (1, 1, 1), 0, parameters[::-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": (1, 65536, 1)}, "the grid"),
        ({"grid": (0, 1, 1)}, "the grid"),
        ({"block": (1, 1, 65)}, "the block"),
        ({"block": (16, 65, 1)}, "more than 1024 threads"),
        ({"block": (16, 5, 1), "directives": ".maxntid 16, 4 .minnctapersm 2"}, "more than 64 threads"),
        ({"block": (32, 1, 1), "directives": ".reqntid 16, 2"}, "reqntid"),
        ({"shared_bytes": 228 << 10}, "shared memory"),
    ],
)
def test_a_launch_beyond_the_limits_of_hardware_is_refused(options, message):
    with pytest.raises(ptx.Fault, match=message):
        prepared("", **options)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ex2.approx.f32 %r0, %r1;", r"test, line 8, `ex2.approx.f32 %r0, %r1`: .*approximation"),
        ("div.full.f32 %r0, %r1, %r2;", "approximation"),
        ("fma.rn.ftz.f32 %r0, %r1, %r2, %r2;", "flushes"),
        ("mul.f32 %r0, %r1, %r2;", "may fuse"),
        ("add.f64 %d0, %d1, %d2;", "may fuse"),
        ("atom.global.add.f32 %r0, [%x0], %r1;", "order of threads"),
        ("activemask.b32 %r0;", "does not know activemask"),
        ("cvt.rn.relu.f16.f32 %h0, %r1;", "does not know"),
        ("cvt.f16.f32 %h0, %r1;", "this form"),
        ("add.u32 %r0, %r1;", "2 operands"),
        ("bar.sync 1, 64;", "2 operands"),
        ("mov.u32 %r0, %clock;", "operand %clock"),
        ("add.u32 %r0, %r1, %d1;", "has 64 bits"),
        ("mov.u32 %r24, 0;", "not a register"),
        ("bra nowhere;", "no label"),
        (".shared .b8 big[49153];", "49153 bytes"),
        (".maxclusterrank 2;", "Line 8: .*does not know"),
    ],
)
def test_what_is_unknown_or_not_fixed_by_hardware_is_refused_at_load(body, message):
    with pytest.raises(ptx.PtxError, match=message):
        ptx.load(HEADER + kernel(body))


def test_a_module_is_translated_once(monkeypatch):
    prepared(INCREMENT)
    monkeypatch.setattr(ptx.function, "parse", None)
    prepared(INCREMENT)
    with pytest.raises(TypeError):
        prepared(INCREMENT + " // and never seen before")
