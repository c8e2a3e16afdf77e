"""Widens 4-bit floats. It is exact, so each CPU may use whatever instruction it has."""

from typing import Any

from llvmlite import ir

from .integers import emit_joined, emit_pieces
from .primitive import I8, call_llvm, primitive
from .target import FEATURES, IS_ARM
from .vectors import FLOATS, LANES, WORDS, words

_MAGNITUDES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
E2M1_OFFSET = 12
_BYTES = [E2M1_OFFSET + sign * int(2 * each) for sign in (1, -1) for each in _MAGNITUDES]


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
        if "avx512f" in FEATURES:
            return _by_avx512(builder, codes)
        magnitudes = (_magnitudes_by_avx2 if "avx2" in FEATURES else _magnitudes)(builder, codes)
        signs = builder.and_(builder.shl(codes, words(28)), words(-(2**31)))
        return builder.bitcast(builder.or_(magnitudes, signs), FLOATS.ir)

    return FLOATS(WORDS), emit


def _bytes_by_table(builder: Any, codes: Any, name: str, num_lanes: int) -> Any:
    kind = ir.VectorType(I8, 4 * num_lanes)
    table = ir.Constant(kind, _BYTES * (num_lanes // 4))
    pieces = emit_pieces(builder, codes, num_lanes)
    found = [call_llvm(builder, name, kind, table, builder.bitcast(piece, kind)) for piece in pieces]
    return emit_joined(builder, [builder.bitcast(each, pieces[0].type) for each in found])


def _bytes_by_arithmetic(builder: Any, codes: Any) -> Any:
    """From code 5 on a magnitude grows by 2, and at the last by 4. No byte carries into the next."""

    def from_code(code: int) -> Any:
        return builder.and_(builder.lshr(builder.add(low, each_byte(8 - code)), words(3)), each_byte(1))

    def each_byte(value: int) -> Any:
        return words(value * 0x01010101)

    magnitudes = low = builder.and_(codes, each_byte(7))
    for code, extra in ((5, 1), (6, 1), (7, 3)):
        magnitudes = builder.add(magnitudes, builder.mul(from_code(code), words(extra)))
    is_negative = builder.mul(builder.and_(builder.lshr(codes, words(3)), each_byte(1)), words(0xFF))
    taken = builder.shl(builder.and_(magnitudes, is_negative), words(1))
    return builder.sub(builder.add(magnitudes, each_byte(E2M1_OFFSET)), taken)


@primitive
def e2m1_bytes(_: Any, codes: Any) -> Any:
    """For a code in each byte, twice the float that it stands for, plus E2M1_OFFSET."""

    def emit(builder: Any, codes: Any) -> Any:
        if "avx512bw" in FEATURES:
            return _bytes_by_table(builder, codes, "llvm.x86.avx512.pshuf.b.512", 16)
        if "avx2" in FEATURES:
            return _bytes_by_table(builder, codes, "llvm.x86.avx2.pshuf.b", 8)
        if IS_ARM:
            return _bytes_by_table(builder, codes, "llvm.aarch64.neon.tbl1.v16i8", 4)
        return _bytes_by_arithmetic(builder, codes)

    return WORDS(WORDS), emit
