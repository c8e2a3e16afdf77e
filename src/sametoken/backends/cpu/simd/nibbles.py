"""Widens 4-bit floats. It is exact, so each CPU may use whatever instruction it has."""

from typing import Any

from llvmlite import ir

from .primitive import call_llvm, primitive
from .target import FEATURES
from .vectors import FLOATS, LANES, WORDS, words

_MAGNITUDES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]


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
