"""The product on AMX or i8mm beside the ordinary one. These tests run wherever the CPU has either, real or emulated."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from sametoken.backends.cpu.backend import CpuBackend
from sametoken.backends.cpu.program import words_of
from sametoken.backends.cpu.thread_pool import _Entry
from sametoken.backends.cpu.tuning.plans import table_of
from sametoken.kernels.cpu import mma_matmul, walk
from sametoken.kernels.cpu.quantize import GROUP
from sametoken.kernels.cpu.staging import INPUT_WORDS
from sametoken.kernels.language.compiler import wait_until_compiled
from sametoken.kernels.layouts import BY_BITS
from sametoken.utils.weight_types import GGUF_TYPES
from tests.support.candidates import every_plan
from tests.support.gguf_blocks import random_blocks
from tests.support.mma_digest import mma_plan

pytestmark = pytest.mark.skipif(not mma_matmul.is_available(), reason="needs AMX or i8mm")

BITS = {layout.name: bits for bits, layout in BY_BITS.items()}
every_kind = pytest.mark.parametrize("kind", [*BITS, *GGUF_TYPES])
NUM_OUTPUTS, STRIDE, UNTOUCHED = 70, 112, 7.0


@pytest.fixture(scope="module")
def backend():
    yield (backend := CpuBackend(1))
    backend.close()


def fenced(values):
    """A copy that ends where unreadable memory starts."""
    size = -(-values.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    if sys.platform != "win32":
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0)
    copy = memory[size - values.nbytes : size].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def call(kernel, rows, part, scratch, *arguments):
    words = np.array(words_of(arguments), np.int64)
    entry = _Entry(kernel.address())
    wait_until_compiled()
    entry(rows.start, rows.stop, part, scratch.ctypes.data, words.ctypes.data)


class Weights:
    def __init__(self, backend, kind, num_inputs, byte=None):
        """`byte` fills the codes of a GGUF type."""
        if kind in BITS:
            part = np.random.default_rng(0).standard_t(3, (NUM_OUTPUTS, num_inputs)).astype(np.float32)
        else:
            blocks, record = random_blocks(kind, (NUM_OUTPUTS, num_inputs)), GGUF_TYPES[kind]
            for bits in filter(None, (record.codes, record.high_bits) if byte is not None else ()):
                blocks[..., bits.start : bits.start + record.num_weights * bits.width // 8] = byte
            part = blocks.view(record.dtype)[..., 0]
        (self.matrix,) = backend.load_matrix([part], bits=BITS.get(kind)).matrices
        self.data = fenced(self.matrix.data)

    def products(self, x, start=0):
        """The ordinary kernel's and then the other's, each in two parts. They leave out the rows before `start`."""
        (num_rows, depth), staging, x_stride = x.shape, self.matrix.staging(), len(x) * INPUT_WORDS
        staged, rows = fenced(np.zeros(depth // GROUP * x_stride, np.float32)), np.arange(num_rows, dtype=np.int32)
        call(staging.kernel, range(num_rows), 0, staged, rows, x, depth, depth, staged, x_stride, *staging.options)
        multiplier = self.matrix.multiplier()
        usual = next(every_plan(multiplier))
        for plan, scratch_floats in ((usual, walk.SCRATCH_FLOATS), (mma_plan(multiplier), mma_matmul.SCRATCH_FLOATS)):
            table = table_of(multiplier, plan.schedules)
            y = fenced(np.full((num_rows, STRIDE), UNTOUCHED, np.float32))
            scratch = fenced(np.full(scratch_floats, np.nan, np.float32))
            for part in range(2):
                operands = (table, 0, self.data.strides[0], staged, x_stride, self.data, depth)
                call(walk.run_schedule, range(start, num_rows), part, scratch, *operands, NUM_OUTPUTS, 64, y, STRIDE)
            yield y


def inputs(num_rows, depth):
    return np.random.default_rng(num_rows).standard_t(3, (num_rows, depth)).astype(np.float32)


def assert_same_bits(expected, actual):
    assert (expected != UNTOUCHED).any()
    assert np.array_equal(actual.view(np.int32), expected.view(np.int32)), f"with {len(actual)} rows"


def is_in_long_blocks(kind):
    return kind in GGUF_TYPES and GGUF_TYPES[kind].num_weights > GROUP


@every_kind
def test_any_number_of_rows_gives_the_ordinary_kernels_bits(backend, kind):
    depth = 768 if is_in_long_blocks(kind) else 608  # whole chunks and a part of one
    weights = Weights(backend, kind, depth)
    for num_rows in (*range(1, 15), 23, 24, 25, 37, 256):
        assert_same_bits(*weights.products(inputs(num_rows, depth)))


@every_kind
def test_a_task_of_later_rows_gives_those_bits_at_any_depth(backend, kind):
    for num_groups in (8, 16) if is_in_long_blocks(kind) else (1, 2, 3, 8, 9, 16, 17):
        weights = Weights(backend, kind, num_groups * GROUP)
        assert_same_bits(*weights.products(inputs(30, num_groups * GROUP), start=5))


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_the_largest_codes_and_inputs_give_those_bits(backend, kind):
    x = np.float32([[1] * 256, [-1] * 256, [1, -1] * 128, [0] * 256])
    for byte in (0x00, 0xFF, 0x80, 0x7F, 0x77):
        assert_same_bits(*Weights(backend, kind, 256, byte).products(x))


@every_kind
def test_an_input_that_is_not_finite_spoils_its_own_row_only(backend, kind):
    x = inputs(15, 256)
    x[0, 3], x[7, 200] = np.nan, -np.inf
    expected, actual = Weights(backend, kind, 256).products(x)
    assert np.isnan(actual[[0, 7], :NUM_OUTPUTS]).all()
    assert_same_bits(*(np.delete(each, [0, 7], axis=0) for each in (expected, actual)))


@every_kind
def test_the_tuner_may_choose_it_for_many_rows(backend, kind):
    multiplier = Weights(backend, kind, 256).matrix.multiplier()
    chosen = {multiplier.methods[plan.schedules[-1].method].kernel.name() for plan in every_plan(multiplier)}
    assert chosen & {f"amx_matmul_{kind}", f"i8mm_matmul_{kind}"}
