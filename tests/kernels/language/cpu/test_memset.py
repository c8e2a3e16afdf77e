"""The memset that kernels carry where they may not call the C library."""

import ctypes

import llvmlite.binding as llvm
import numpy as np

from sametoken.kernels.language.compiler import _machine
from sametoken.kernels.language.cpu.memset import MEMSET_IR


def test_it_fills_exactly_the_bytes_asked_for_at_any_size_and_alignment():
    linker = llvm.create_mcjit_compiler(llvm.parse_assembly(MEMSET_IR.replace("@", "@own_")), _machine())
    address, size_t = ctypes.c_void_p, ctypes.c_size_t
    memset = ctypes.CFUNCTYPE(address, address, ctypes.c_int32, size_t)(linker.get_function_address("own_memset"))
    bzero = ctypes.CFUNCTYPE(None, address, size_t)(linker.get_function_address("own_bzero"))
    for size in range(200):
        memory, first = np.full(300, 1, np.uint8), 1 + size % 61
        target, after = memory.ctypes.data + first, 300 - first - size
        assert memset(target, 0x1AB, size) == target
        assert memory.tolist() == [1] * first + [0xAB] * size + [1] * after
        bzero(target, size)
        assert memory.tolist() == [1] * first + [0] * size + [1] * after
