"""What the lanes of a warp compute together, and asynchronous copies. Numba compiles these into the scheduler."""

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from . import layout
from .layout import COPY, MAX_PENDING_COPIES, MAX_THREADS, POISON, WARP_SIZE

native = numba.njit(_nrt=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)


@intrinsic
def array_at(typing_context, address, count, dtype):
    """Stands for `numba.carray`, which needs Numba's runtime. Without that, the object code can be kept on disk."""
    array_type = numba.types.Array(dtype.dtype, 1, "C")

    def generate(context, builder, signature, arguments):
        array = context.make_array(array_type)(context, builder)
        size = context.get_constant(numba.int64, context.get_abi_sizeof(context.get_data_type(array_type.dtype)))
        data = builder.inttoptr(arguments[0], array.data.type)
        context.populate_array(array, data=data, shape=[arguments[1]], strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()

    return array_type(numba.int64, numba.int64, dtype), generate


@native
def shuffle(lanes, members):
    """Returns a lane whose source takes no part, or -1."""
    for lane in range(0 if members & 0xFFFF else 16, WARP_SIZE if members >> 16 else 16):
        if members >> lane & 1:
            source = np.int64(lanes[lane].operands[1])
            if not members >> source & 1:
                return lane
            lanes[lane].results[0] = lanes[source].operands[0]
    return -1


@native
def vote(lanes, members):
    ballot = 0
    for lane in range(WARP_SIZE):
        if members >> lane & 1:
            ballot |= np.int64(lanes[lane].operands[0]) << lane
    for lane in range(WARP_SIZE):
        if members >> lane & 1:
            lanes[lane].results[0] = ballot
            lanes[lane].results[1] = members


@native
def load_matrix(lanes, variant):
    """Lane 8m + r holds row r of matrix m. Lane 4r + c gets elements 2c and 2c + 1 of row r, or of column r."""
    for matrix in range(variant % layout.MATRIX_TRANSPOSED):
        for lane in range(WARP_SIZE):
            group, place = lane >> 2, lane & 3
            if variant & layout.MATRIX_TRANSPOSED:
                low = lanes[8 * matrix + 2 * place].operands[group >> 1] >> 16 * (group & 1)
                high = lanes[8 * matrix + 2 * place + 1].operands[group >> 1] >> 16 * (group & 1)
                lanes[lane].results[matrix] = low & 0xFFFF | high << 16
            else:
                lanes[lane].results[matrix] = lanes[8 * matrix + group].operands[place]


@intrinsic
def _dot_product(typing_context, a, b, a_signed, b_signed):
    """Multiplies the 32 bytes at two addresses, with the host's vectors."""

    def generate(context, builder, signature, arguments):
        def widen(address, is_signed):
            row = builder.load(builder.inttoptr(address, _vector(8).as_pointer()), align=1)
            halves = builder.select(is_signed, builder.sext(row, _vector(16)), builder.zext(row, _vector(16)))
            return builder.sext(halves, _vector(32))

        kind = ir.FunctionType(ir.IntType(32), [_vector(32)])
        add = cgutils.get_or_insert_function(builder.module, kind, "llvm.vector.reduce.add.v32i32")
        return builder.call(add, [builder.mul(widen(*arguments[0::2]), widen(*arguments[1::2]))])

    return numba.int32(numba.int64, numba.int64, numba.boolean, numba.boolean), generate


def _vector(bits):
    return ir.VectorType(ir.IntType(bits), 32)


@native
def matrix_multiply_add(block, lanes, variant):
    """The layouts are the manual's: "Matrix Fragments for mma.m16n8k32", and "for mma.m16n8k16 with integer type".

    The fragments of depth 16 are the first halves of those of depth 32, so the second halves count as zero.
    """
    a, b = block.matrix_a, block.matrix_b  # [row, k / 4] and [column, k / 4]: a register holds four steps of k
    a_signed, b_signed = variant & layout.MMA_A_SIGNED != 0, variant & layout.MMA_B_SIGNED != 0
    for lane in range(WARP_SIZE):
        group, place, operands = lane >> 2, lane & 3, lanes[lane].operands
        a[8 * group + place] = operands[0]
        a[8 * (group + 8) + place] = operands[1]
        a[8 * group + 4 + place] = operands[2] if variant & layout.MMA_K32 else 0
        a[8 * (group + 8) + 4 + place] = operands[3] if variant & layout.MMA_K32 else 0
        b[8 * group + place] = operands[4]
        b[8 * group + 4 + place] = operands[5]
    a_start, b_start = np.int64(a.ctypes.data), np.int64(b.ctypes.data)
    for lane in range(WARP_SIZE):
        group, place = lane >> 2, lane & 3
        for i in range(4):
            row, column = group if i < 2 else group + 8, 2 * place + (i & 1)
            product = _dot_product(a_start + 32 * row, b_start + 32 * column, a_signed, b_signed)
            total = np.int64(product) + np.int32(lanes[lane].operands[6 + i])
            if variant & layout.MMA_SATURATES:
                total = min(max(total, -(1 << 31)), (1 << 31) - 1)
            lanes[lane].results[i] = total


@native
def _copy(block, thread, number):
    """Each thread has a ring of pending copies."""
    rings = array_at(block.copies, MAX_THREADS * MAX_PENDING_COPIES, COPY)
    return rings[number % MAX_PENDING_COPIES * MAX_THREADS + thread.index]


@native
def start_copy(block, thread):
    """Hardware may write the target at any time until the wait, so it holds poison until then."""
    copy = _copy(block, thread, thread.copies_started)
    thread.copies_started += 1
    copy.source, copy.group = thread.address, thread.groups_committed
    copy.target = np.int64(block.shared.ctypes.data) + thread.operands[0]
    copy.num_bytes, copy.source_bytes = thread.operands[1], thread.operands[2]
    target = array_at(copy.target, 16, np.uint8)
    for index in range(copy.num_bytes):
        target[index] = POISON >> 8 * (index & 1) & 255


@native
def finish_copies(block, thread, num_pending_groups):
    while thread.copies_done < thread.copies_started:
        copy = _copy(block, thread, thread.copies_done)
        if copy.group >= thread.groups_committed - num_pending_groups:
            return
        thread.copies_done += 1
        source, target = array_at(copy.source, 16, np.uint8), array_at(copy.target, 16, np.uint8)
        for index in range(copy.num_bytes):
            target[index] = source[index] if index < copy.source_bytes else 0
