"""Widens 4-bit codes. It is exact, so each device may use whatever instruction it has."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from .cpu.integers import emit_joined, emit_pieces
from .cpu.target import FEATURES, IS_ARM
from .cuda.lanes import emit_nvvm
from .primitive import I8, I32, call_llvm, primitive
from .targets import on_gpu
from .vectors import FLOATS, LANES, WORDS, emit_load, emit_splat, words

_MAGNITUDES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
E2M1_OFFSET = 12
E2M1_BYTES = [E2M1_OFFSET + sign * int(2 * each) for sign in (1, -1) for each in _MAGNITUDES]
"""For each code, twice the float that it stands for, plus E2M1_OFFSET."""
_FOUR_WORDS = ir.VectorType(I32, 4)
_LOOK_UPS = (
    ("avx512bw" in FEATURES, "llvm.x86.avx512.pshuf.b.512", 16),
    ("avx2" in FEATURES, "llvm.x86.avx2.pshuf.b", 8),
    (IS_ARM, "llvm.aarch64.neon.tbl1.v16i8", 4),
)
_LOOK_UP = next(((name, num_lanes) for is_there, name, num_lanes in _LOOK_UPS if is_there), None)


def _by_avx512(builder: Any, codes: Any) -> Any:
    table = ir.Constant(FLOATS.ir, [*_MAGNITUDES, *(-each for each in _MAGNITUDES)])
    return call_llvm(builder, "llvm.x86.avx512.permvar.sf.512", FLOATS.ir, table, codes)


def _magnitudes_by_avx2(builder: Any, codes: Any) -> Any:
    table = ir.Constant(ir.VectorType(ir.FloatType(), 8), _MAGNITUDES)
    halves = (builder.shuffle_vector(codes, codes, words(list(range(first, first + 8)))) for first in (0, 8))
    low, high = (call_llvm(builder, "llvm.x86.avx2.permps", table.type, table, half) for half in halves)
    return builder.bitcast(builder.shuffle_vector(low, high, words(list(range(LANES)))), WORDS.ir)


def _magnitudes(builder: Any, codes: Any) -> Any:
    """From code 2 on, the three bits are a float's last two of exponent and its first of mantissa."""
    codes = builder.and_(codes, words(7))
    normal = builder.add(builder.shl(codes, words(22)), words(126 << 23))
    return builder.select(builder.icmp_signed("<", codes, words(2)), builder.mul(codes, words(126 << 23)), normal)


@primitive
def widen_e2m1(_: Any, codes: Any) -> Any:
    """The float that each lane's lowest nibble stands for."""

    def emit(builder: Any, codes: Any) -> Any:
        if "avx512f" in FEATURES and not on_gpu():
            return _by_avx512(builder, codes)
        magnitudes = (_magnitudes_by_avx2 if "avx2" in FEATURES and not on_gpu() else _magnitudes)(builder, codes)
        signs = builder.and_(builder.shl(codes, words(28)), words(-(2**31)))
        return builder.bitcast(builder.or_(magnitudes, signs), FLOATS.ir)

    return FLOATS(WORDS), emit


def _look_up_by_comparing(builder: Any, table: Any, codes: Any) -> Any:
    kind = ir.VectorType(I8, 4 * LANES)
    found = table = builder.bitcast(table, kind)
    for code in range(16):
        is_it = builder.icmp_unsigned("==", builder.bitcast(codes, kind), ir.Constant(kind, [code] * kind.count))
        found = builder.select(is_it, builder.shuffle_vector(table, table, words([code] * kind.count)), found)
    return builder.bitcast(found, WORDS.ir)


def _look_up_on_gpu(builder: Any, table: Any, codes: Any) -> Any:
    """`table` is four words. `prmt` chooses among eight bytes by nibbles, and one from 8 on spreads a byte's sign."""

    def permuted(low: Any, high: Any, nibbles: Any) -> Any:
        return emit_nvvm(builder, "prmt", I32, low, high, nibbles)

    four, codes = [builder.extract_element(table, I32(at)) for at in range(4)], builder.extract_element(codes, I32(0))
    low_bits = builder.and_(codes, I32(0x07070707))
    nibbles = permuted(builder.or_(low_bits, builder.lshr(low_bits, I32(4))), I32(0), I32(0x4420))
    first, second = permuted(four[0], four[1], nibbles), permuted(four[2], four[3], nibbles)
    is_second = permuted(builder.shl(codes, I32(4)), I32(0), I32(0xBA98))
    return emit_splat(builder, builder.xor(first, builder.and_(builder.xor(first, second), is_second)))


def _emit_look_up(builder: Any, table: Any, codes: Any) -> Any:
    if not _LOOK_UP:
        return _look_up_by_comparing(builder, table, codes)
    name, num_lanes = _LOOK_UP
    kind, pieces = ir.VectorType(I8, 4 * num_lanes), emit_pieces(builder, codes, num_lanes)
    table = builder.bitcast(emit_pieces(builder, table, num_lanes)[0], kind)
    found = [call_llvm(builder, name, kind, table, builder.bitcast(piece, kind)) for piece in pieces]
    return emit_joined(builder, [builder.bitcast(each, pieces[0].type) for each in found])


def byte_table(values: Sequence[int]) -> Any:
    """Makes the function that replaces the nibble in each byte with that one of these 16 bytes."""

    @primitive
    def bytes_of(_: Any, codes: Any) -> Any:
        def emit(builder: Any, codes: Any) -> Any:
            if on_gpu():
                table = ir.Constant(ir.VectorType(I8, 16), list(values))
                return _look_up_on_gpu(builder, builder.bitcast(table, _FOUR_WORDS), codes)
            table = ir.Constant(ir.VectorType(I8, 4 * LANES), [*values] * 4)
            return _emit_look_up(builder, builder.bitcast(table, WORDS.ir), codes)

        return WORDS(WORDS), emit

    return bytes_of


@primitive
def look_up(_: Any, table: Any, codes: Any) -> Any:
    """For a nibble in each byte, that byte of a table that repeats every 16."""
    return WORDS(WORDS, WORDS), _emit_look_up


@primitive
def look_up_at(_: Any, table: Any, codes: Any) -> Any:
    """The same for a table in memory, which is aligned to its 16 bytes."""

    def emit(builder: Any, address: Any, codes: Any) -> Any:
        if on_gpu():
            return _look_up_on_gpu(builder, builder.load(builder.bitcast(address, _FOUR_WORDS.as_pointer())), codes)
        return _emit_look_up(builder, emit_load(builder, address, WORDS.ir), codes)

    return WORDS(table, WORDS), emit
