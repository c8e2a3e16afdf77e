"""What threads do together, the order in which they run, and the faults of those that do not meet."""

import itertools

import numpy as np
import pytest

from .ptx import Fault, layout
from .ptx_support import each_thread, launch, ptxas_accepts_the_kernels  # noqa: F401

LANES = np.arange(32)
POISON = 0x7FFF_7FFF
OWN_HALF = "and.b32 %r7, %t, 16; shl.b32 %r7, 0xffff, %r7; setp.lt.u32 %p7, %t, 16;"  # the mask, and whether it is low
SHARED = ".shared .align 16 .b8 tile[1024]; mov.u32 %r6, tile;"


@pytest.mark.parametrize("size", [8, 32])
@pytest.mark.parametrize("mode", ["up", "down", "bfly", "idx"])
def test_a_shuffle_stays_within_its_segment(mode, size):
    first = LANES // size * size
    source = {"up": LANES - 3, "down": LANES + 3, "bfly": LANES ^ 11, "idx": first + 11 % size}[mode]
    is_valid = (source < first + size) & ((source >= first) | (mode == "bfly"))
    operands = f"{3 if mode in ('up', 'down') else 11}, {32 - size << 8 | (mode != 'up') * 31}"
    result = each_thread(f"shfl.sync.{mode}.b32 %r0|%p0, %t, {operands}, -1; @%p0 add.u32 %r0, %r0, 100;")
    assert result.tolist() == np.where(is_valid, source + 100, LANES).tolist()


@pytest.mark.parametrize("block", [(16, 1, 1), (16, 3, 1)])
def test_half_warps_loop_and_shuffle_apart(block):
    body = f"""{OWN_HALF} mov.u32 %r0, %t; mov.u32 %r1, %tid.y;
        again: shfl.sync.bfly.b32 %r2, %r0, 1, 0x101f, %r7; add.u32 %r0, %r0, %r2;
        sub.u32 %r1, %r1, 1; setp.ge.s32 %p0, %r1, 0; @%p0 bra again; bar.warp.sync -1;"""
    threads = np.arange(16 * block[1])
    assert each_thread(body, block).tolist() == ((threads + (threads ^ 1)) << threads // 16).tolist()


def test_votes_count_the_lanes_of_the_mask_that_have_not_exited():
    body = f"""{OWN_HALF} setp.eq.u32 %p0, %t, 31; @%p0 exit; setp.gt.u32 %p0, %t, 12;
        vote.sync.ballot.b32 %r0, %p0, %r7; vote.sync.all.pred %p1, %p0, %r7; vote.sync.any.pred %p2, !%p0, %r7;
        vote.sync.uni.pred %p3, !%p0, %r7; @%p1 or.b32 %r0, %r0, 1; @%p2 or.b32 %r0, %r0, 2; @%p3 or.b32 %r0, %r0, 4;"""
    for seed in range(4):
        assert each_thread(body, seed=seed).tolist() == [0xE002] * 16 + [0x7FFF_0005] * 15 + [0]


@pytest.mark.parametrize(("barrier", "distance"), [("bar.sync 0;", 32), ("bar.warp.sync -1;", 1)])
def test_a_missing_barrier_gives_poison_with_every_seed(monkeypatch, barrier, distance):
    monkeypatch.delenv("SAMETOKEN_FIND_RACES", raising=False)

    def exchange(between, seed):
        body = f"""{SHARED} mad.lo.u32 %r1, %t, 4, %r6; st.shared.u32 [%r1], %t; {between}
            xor.b32 %r1, %t, {distance}; mad.lo.u32 %r1, %r1, 4, %r6; ld.shared.u32 %r0, [%r1];"""
        return each_thread(body, (16, 8, 1), seed=seed)

    for seed in range(4):
        assert (exchange(barrier, seed) == np.arange(128) ^ distance).all()
        assert (exchange("", seed) == POISON).sum() == 64


@pytest.mark.parametrize(
    ("between", "distance", "is_ordered"),
    [
        ("bar.sync 0;", 32, True),
        ("bar.warp.sync -1;", 16, True),
        ("bar.warp.sync %r7;", 1, True),
        ("shfl.sync.idx.b32 %r0, %t, 0, 31, -1;", 1, False),
        ("bar.warp.sync %r7; vote.sync.any.pred %p0, %p7, -1;", 16, False),
    ],
)
def test_only_barriers_order_memory_when_races_are_sought(monkeypatch, between, distance, is_ordered):
    """Each of these makes the threads take turns, so the answer is right unless races are sought."""
    body = f"""{OWN_HALF} {SHARED} mad.lo.u32 %r1, %t, 4, %r6; st.shared.u32 [%r1], %t; {between}
        xor.b32 %r1, %t, {distance}; mad.lo.u32 %r1, %r1, 4, %r6; ld.shared.u32 %r0, [%r1];"""
    for setting, expected in (("0", True), ("1", is_ordered)):
        monkeypatch.setenv("SAMETOKEN_FIND_RACES", setting)
        assert (each_thread(body, (64, 1, 1)) == (np.arange(64) ^ distance if expected else POISON)).all()


@pytest.mark.parametrize("options", [{"grid": (2, 1, 1)}, {"block": (33, 1, 1)}])
def test_a_lost_update_gives_poison_when_races_are_sought_but_equal_stores_do_not(monkeypatch, options):
    monkeypatch.setenv("SAMETOKEN_FIND_RACES", "1")
    body = f"""{SHARED} and.b32 %r0, %t, 31; setp.ne.u32 %p0, %r0, 0; @%p0 exit;
        ld.global.u32 %r0, [%x0]; add.u32 %r0, %r0, 1; st.global.u32 [%x0], %r0;
        st.global.u32 [%x0+4], 5; ld.global.u32 %r0, [%x0+4]; st.global.u32 [%x0+8], %r0; st.global.u8 [%x0+12], %i;
        mad.lo.u32 %r1, %t, 4, %r6; st.shared.u32 [%r1], 7; ld.shared.u32 %r0, [%r1]; st.global.u32 [%x0+16], %r0;"""
    (result,) = launch(body, np.array([0, 0, 0, 9, 0], np.uint32), **options)
    assert result[0] != 2
    assert result[1:].tolist() == [5, 5, 0xFF, 7]


def test_an_endless_loop_is_a_fault(monkeypatch):
    monkeypatch.setattr(layout, "MAX_LOOP_TURNS", 1000)
    with pytest.raises(Fault, match="seems endless"):
        each_thread("again: bar.sync 0; bra again;")


def test_the_seed_picks_the_order_of_blocks_warps_and_lanes():
    def tickets(seed):
        body = "atom.global.add.u32 %r0, [%x1], 1; mad.wide.u32 %d0, %i, 4, %x0; st.global.u32 [%d0], %r0;"
        arrays = np.zeros((6, 3, 32), np.int32), np.zeros(1, np.int32)
        return launch(body, *arrays, grid=(6, 1, 1), block=(96, 1, 1), seed=seed)[0]

    runs = [tickets(seed) for seed in range(12)]
    assert (tickets(0) == runs[0]).all()
    assert all(sorted(run.flat) == list(range(576)) for run in runs)
    for level in (np.s_[:, 0, 0], np.s_[0, :, 0], np.s_[0, 0, :]):
        assert len({tuple(run[level].argsort()) for run in runs}) > 3


def test_special_registers_have_three_dimensions():
    body = "mov.u32 %r0, 0;"
    for name, axis in itertools.product(("ctaid", "tid"), "zyx"):
        body += f"mov.u32 %r1, %n{name}.{axis}; mov.u32 %r2, %{name}.{axis}; mad.lo.u32 %r0, %r0, %r1, %r2;"
    body += """mov.u32 %r1, %laneid; mov.u32 %r2, %dynamic_smem_size; add.u32 %r1, %r1, %r2;
        mad.wide.u32 %d0, %r0, 4, %x0; red.global.add.u32 [%d0], %r1;"""
    (result,) = launch(body, np.zeros((24, 96), np.int32), grid=(4, 3, 2), block=(16, 2, 3), shared_bytes=100)
    assert (result == np.arange(96) % 32 + 100).all()


@pytest.mark.parametrize(("depth", "a_type", "b_type"), [(32, "s8", "s8"), (32, "u8", "s8"), (16, "s8", "u8")])
def test_ldmatrix_and_mma_multiply_plain_matrices(depth, a_type, b_type):
    """A is row-major and B column-major, as in the usual pairing of the two, so only D's layout is spelled out here."""
    random, dtypes = np.random.default_rng(0), {"s8": np.int8, "u8": np.uint8}
    a, b = (
        random.integers(0, 256, (16, 32)).astype(dtypes[a_type]),
        random.integers(0, 256, (8, 32)).astype(dtypes[b_type]),
    )
    c = random.integers(-(2**31), 2**31, (16, 8)).astype(np.int32)
    fragments = "{%r8, %r9, %r10, %r11}, {%r12, %r13}" if depth == 32 else "{%r8, %r9}, {%r12}"
    body = f"""{SHARED} mad.lo.u32 %r1, %t, 16, %r6; mad.wide.u32 %d0, %t, 16, %x0; mad.wide.u32 %d1, %t, 16, %x1;
        cp.async.cg.shared.global [%r1], [%d0], 16; setp.lt.u32 %p0, %t, 16;
        @%p0 cp.async.ca.shared.global [%r1+512], [%d1], 16; cp.async.wait_all; bar.warp.sync -1;
        rem.u32 %r1, %t, 16; div.u32 %r2, %t, 16; mad.lo.u32 %r1, %r1, 2, %r2; mad.lo.u32 %r1, %r1, 16, %r6;
        ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{%r8, %r9, %r10, %r11}}, [%r1];
        rem.u32 %r1, %t, 8; div.u32 %r2, %t, 8; mad.lo.u32 %r1, %r1, 2, %r2; mad.lo.u32 %r1, %r1, 16, %r6;
        ldmatrix.sync.aligned.m8n8.x2.shared.b16 {{%r12, %r13}}, [%r1+512];
        mad.wide.u32 %d2, %t, 8, %x2; ld.global.v2.b32 {{%r0, %r1}}, [%d2]; ld.global.v2.b32 {{%r2, %r3}}, [%d2+256];
        mma.sync.aligned.m16n8k{depth}.row.col.s32.{a_type}.{b_type}.s32
            {{%r0, %r1, %r2, %r3}}, {fragments}, {{%r0, %r1, %r2, %r3}};
        st.global.v2.b32 [%d2], {{%r0, %r1}}; st.global.v2.b32 [%d2+256], {{%r2, %r3}};"""
    result = launch(body, a, b, c, block=(16, 2, 1))[2]
    assert (result == c + a[:, :depth].astype(np.int32) @ b[:, :depth].astype(np.int32).T).all()


def test_ldmatrix_transposes():
    body = f"""{SHARED} mad.wide.u32 %d0, %t, 4, %x0; ld.global.b32 %r0, [%d0]; mad.lo.u32 %r1, %t, 4, %r6;
        st.shared.b32 [%r1], %r0; bar.warp.sync -1; mad.lo.u32 %r1, %t, 16, %r6;
        ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {{%r0}}, [%r1]; st.global.b32 [%d0], %r0;"""
    matrix = np.arange(64, dtype=np.uint16).reshape(8, 8)
    assert (launch(body, matrix, block=(32, 1, 1))[0] == matrix.T).all()


@pytest.mark.parametrize(
    ("wait", "num_done"),
    [("", 0), ("cp.async.wait_group 1;", 1), ("cp.async.wait_group 0;", 2), ("cp.async.wait_all;", 3)],
)
def test_a_copy_arrives_only_when_it_is_waited_for(wait, num_done):
    body = f"""{SHARED} st.shared.v4.b32 [tile], {{9, 9, 9, 9}};
        cp.async.ca.shared.global [tile], [%x0], 4; cp.async.commit_group;
        cp.async.ca.shared.global [tile+4], [%x0+4], 4, 1; cp.async.commit_group;
        cp.async.ca.shared.global [tile+8], [%x1], 4, 0; {wait}
        ld.shared.v4.b32 {{%r0, %r1, %r2, %r3}}, [tile]; st.global.v4.b32 [%x0], {{%r0, %r1, %r2, %r3}};"""
    (result,) = launch(body, np.array([0x1111, 0x2222, 0, 0], np.uint32))
    assert result.tolist() == [0x1111, 0x22, 0][:num_done] + [POISON] * (3 - num_done) + [9]


MMA = "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%r0, %r1, %r2, %r3}, {%t, %t}, {%t}, {%t, %t, %t, %t};"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("bar.warp.sync 0xffff;", "not in its own mask, 0x0000ffff"),
        ("shfl.sync.bfly.b32 %r0, %t, 16, 31, %r7;", "shuffles from lane"),
        ("@%p7 exit; shfl.sync.idx.b32 %r0, %t, 0, 31, -1;", "shuffles from lane 0, which has exited"),
        ("@%p7 bar.warp.sync -1; bar.sync 0;", "deadlock.*0x0000ffff wait on line .* with mask 0xffffffff"),
        ("@%p7 bar.warp.sync -1; @!%p7 vote.sync.any.pred %p0, %p7, -1;", "deadlock"),
        ("setp.eq.u32 %p0, %t, 0; selp.b32 %r7, -1, %r7, %p0; bar.warp.sync %r7;", "deadlock"),
        ("@%p7 bar.sync 0; @!%p7 bar.sync 0;", "a different barrier"),
        (f"@%p7 exit; {MMA}", "needs all 32 lanes"),
        (f"@%p7 {MMA} @!%p7 {MMA}", "deadlock"),
        (f"{SHARED} more: cp.async.ca.shared.global [tile], [%x0], 4; bra more;", "copies pending"),
    ],
)
def test_threads_that_do_not_meet_are_a_fault(body, message):
    with pytest.raises(Fault, match=message):
        each_thread(OWN_HALF + body)
