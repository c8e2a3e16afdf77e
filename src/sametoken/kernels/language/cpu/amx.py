"""Intel's AMX-INT8, which multiplies matrices of bytes exactly, in eight tile registers of its own.

The CPU does not rename those registers, so products take *turns*: even and odd turns have their own registers for the
inputs and the results, and can overlap. A product has two vectors of outputs, each in a register of its own.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from ..primitive import I8, I16, I64, call_llvm, primitive
from ..vectors import LANES, emit_store
from .target import FEATURES, TRIPLE

IS_TARGETED = {"amx-tile", "amx-int8", "avx512f"} <= FEATURES and "linux" in TRIPLE
"""Whether kernels can be compiled for it. Running one also takes `request_permission`."""

CONFIG_WORDS = 16

_RESULTS, _INPUTS, _WEIGHTS = ((0, 1), (2, 3)), (4, 5), (6, 7)  # by [turn][half], [turn] and [half]
_VECTOR_BYTES = 4 * LANES
_PALETTE, _WIDTHS_AT, _HEIGHTS_AT = 1, 16, 48
_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


@functools.cache
def request_permission() -> bool:
    """Ask Linux to let this process use the tile registers. The answer holds for all its threads and its forks.

    Linux refuses before version 5.16, and if a thread's alternate signal stack is too small to save the registers.
    Once it has agreed, it refuses such stacks instead.
    """
    arguments = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return bool(ctypes.CDLL(None).syscall(*arguments) == 0)


def _emit(builder: Any, instruction: str, *operands: Any) -> None:
    """An integer among the operands names a tile register."""
    values = (I8(each) if isinstance(each, int) else each for each in operands)
    call_llvm(builder, f"llvm.x86.{instruction}", ir.VoidType(), *values)


def _byte_at(builder: Any, address: Any, offset: int = 0) -> Any:
    return builder.gep(builder.bitcast(address, I8.as_pointer()), [I64(offset)])


def _emit_in_turn(builder: Any, turn: Any, emit_for_parity: Callable[[int], None]) -> None:
    """An instruction holds its registers' numbers, so each parity needs its own code."""
    with builder.if_else(builder.trunc(turn, ir.IntType(1))) as (if_odd, if_even):
        with if_odd:
            emit_for_parity(1)
        with if_even:
            emit_for_parity(0)


@primitive
def configure_tiles(_: Any, config: Any, num_rows: Any, num_steps: Any) -> Any:
    """Shape this thread's registers for up to 16 rows of up to 16 words of inputs. It writes CONFIG_WORDS words."""

    def emit(builder: Any, config: Any, num_rows: Any, num_steps: Any) -> None:
        shapes = dict.fromkeys((*_RESULTS[0], *_RESULTS[1]), (num_rows, I64(_VECTOR_BYTES)))
        shapes |= dict.fromkeys(_INPUTS, (num_rows, builder.mul(num_steps, I64(4))))
        shapes |= dict.fromkeys(_WEIGHTS, (num_steps, I64(_VECTOR_BYTES)))
        num_bytes = 4 * CONFIG_WORDS
        emit_store(builder, config, ir.Constant(ir.VectorType(I8, num_bytes), [_PALETTE] + [0] * (num_bytes - 1)))
        for register, (height, width) in shapes.items():
            emit_store(builder, _byte_at(builder, config, _WIDTHS_AT + 2 * register), builder.trunc(width, I16))
            emit_store(builder, _byte_at(builder, config, _HEIGHTS_AT + register), builder.trunc(height, I8))
        _emit(builder, "ldtilecfg", _byte_at(builder, config))

    return types.none(config, types.int64, types.int64), emit


@primitive
def release_tiles(_: Any) -> Any:
    """Until this, every switch of threads saves 8 KB of registers, and the core cannot sleep deeply."""
    return types.none(), lambda builder: _emit(builder, "tilerelease")


@primitive
def start_product(_: Any, turn: Any, inputs: Any, stride: Any, weights: Any) -> Any:
    """Multiply signed bytes: rows of `inputs` that are `stride` words apart, and `weights` as [step][32 outputs]."""

    def emit(builder: Any, turn: Any, inputs: Any, stride: Any, weights: Any) -> None:
        def emit_for_parity(parity: int) -> None:
            _emit(builder, "tileloadd64", _INPUTS[parity], _byte_at(builder, inputs), builder.mul(stride, I64(4)))
            for half, result in enumerate(_RESULTS[parity]):
                columns = _byte_at(builder, weights, half * _VECTOR_BYTES)
                _emit(builder, "tileloadd64", _WEIGHTS[half], columns, I64(2 * _VECTOR_BYTES))
                _emit(builder, "tilezero", result)
                _emit(builder, "tdpbssd", result, _INPUTS[parity], _WEIGHTS[half])

        _emit_in_turn(builder, turn, emit_for_parity)

    return types.none(types.int64, inputs, types.int64, weights), emit


@primitive
def store_product(_: Any, turn: Any, target: Any) -> Any:
    """Store that turn's 32-bit sums as [row][32 outputs]. It must come before the start of the turn after the next."""

    def emit(builder: Any, turn: Any, target: Any) -> None:
        def emit_for_parity(parity: int) -> None:
            for half, result in enumerate(_RESULTS[parity]):
                columns = _byte_at(builder, target, half * _VECTOR_BYTES)
                _emit(builder, "tilestored64", result, columns, I64(2 * _VECTOR_BYTES))

        _emit_in_turn(builder, turn, emit_for_parity)

    return types.none(types.int64, target), emit
