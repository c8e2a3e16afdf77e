"""`python -m tests.support.mma_models SET ARGUMENT...` runs pytest with a model in place of AMX or of i8mm.

A model checks a kernel's logic on a CPU that lacks the instruction. It cannot check our reading of the manual.
"""

import sys

import numpy as np
import pytest
from llvmlite import ir

from sametoken.kernels.cpu import amx_matmul, i8mm_matmul, mma_matmul
from sametoken.kernels.language.cpu import amx, i8mm
from sametoken.kernels.language.pointers import as_address, as_longs, plus_bytes
from sametoken.kernels.language.primitive import I32, inline
from sametoken.kernels.language.vectors import words

_STATE = np.zeros(2 + 2 * 16 * 32, np.int64)  # rows, steps, and results as [turn][row][output]. For one thread only
_ADDRESS = _STATE.ctypes.data


@inline
def _configure_tiles(config, num_rows, num_steps):
    config[amx.CONFIG_WORDS - 1], state = 0, as_longs(_ADDRESS)
    state[0], state[1] = num_rows, num_steps


@inline
def _release_tiles():
    as_longs(_ADDRESS)[0] = 0


@inline
def _signed_byte(word, index):
    return ((word >> 8 * index & 255) ^ 128) - 128


@inline
def _start_product(turn, inputs, stride, weights):
    state, inputs = as_longs(_ADDRESS), plus_bytes(weights, as_address(inputs) - as_address(weights))
    for cell in range(state[0] * 32):
        total = 0
        for step in range(state[1]):
            a, b = inputs[cell // 32 * stride + step], weights[step * 32 + cell % 32]
            for index in range(4):
                total += _signed_byte(a, index) * _signed_byte(b, index)
        state[2 + turn % 2 * 512 + cell] = total


@inline
def _store_product(turn, target):
    state = as_longs(_ADDRESS)
    for cell in range(state[0] * 32):
        target[cell] = state[2 + turn % 2 * 512 + cell]


def _emit_smmla(builder, sums, inputs, weights):
    for k in range(8):
        a, b = (
            builder.sext(builder.shuffle_vector(each, each, words([8 * i + k for i in rows])), ir.VectorType(I32, 4))
            for each, rows in ((inputs, (0, 0, 1, 1)), (weights, (0, 1, 0, 1)))
        )
        sums = builder.add(sums, builder.mul(a, b))
    return sums


if __name__ == "__main__":
    mma_matmul._INSTRUCTIONS = {"amx": amx_matmul, "i8mm": i8mm_matmul}[sys.argv[1]]
    mma_matmul.is_available, mma_matmul.SCRATCH_FLOATS = lambda: True, mma_matmul._INSTRUCTIONS.SCRATCH_FLOATS
    amx.configure_tiles, amx.release_tiles = _configure_tiles, _release_tiles
    amx.start_product, amx.store_product, i8mm._emit_smmla = _start_product, _store_product, _emit_smmla
    sys.exit(pytest.main(sys.argv[2:]))
