"""Looks up and changes the bytes of codebook weights. It is exact, so each device may use any instruction."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import RequireLiteralValue
from numpy.typing import NDArray

from .cpu.target import FEATURES
from .primitive import I8, I16, I32, I64, call_llvm, primitive
from .targets import on_gpu
from .vectors import WORDS, emit_load, vector_of, words


def _bytes() -> Any:
    return vector_of(I8, 4)


def _shorts() -> Any:
    return vector_of(I16, 2)


def _filled(kind: Any, value: int) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def _permuted(builder: Any, table: Any, size: int, low: Any, high: Any) -> Any:
    """One instruction chooses among two registers of bytes. Each higher bit of the index halves the candidates."""
    halves = [builder.gep(table, [I64(at)]) for at in (0, size // 2)]
    if size == 2 * _bytes().count:
        first, second = (emit_load(builder, half, _bytes()) for half in halves)
        return call_llvm(builder, "llvm.x86.avx512.vpermi2var.qi.512", _bytes(), first, low, second)
    first, second = (_permuted(builder, half, size // 2, low, high) for half in halves)
    byte, bit = (low, -128) if size == 256 else (high, size // 512)
    is_second = builder.icmp_unsigned("!=", builder.and_(byte, _filled(_bytes(), bit)), _filled(_bytes(), 0))
    return builder.select(is_second, second, first)


def _transposed(builder: Any, a: Any, b: Any) -> list[Any]:
    """The even bytes of both, taking turns, and then their odd bytes."""
    orders = ([byte // 2 * 2 + odd + byte % 2 * _bytes().count for byte in range(_bytes().count)] for odd in (0, 1))
    a, b = builder.bitcast(a, _bytes()), builder.bitcast(b, _bytes())
    return [builder.shuffle_vector(a, b, words(order)) for order in orders]


def _by_permuting(builder: Any, table: Any, size: int, indices: list[Any]) -> list[Any]:
    index_bytes, table = _transposed(builder, *indices), builder.bitcast(table, I8.as_pointer())
    planes = (builder.gep(table, [I64(plane * size)]) for plane in (2, 3))
    return _transposed(builder, *(_permuted(builder, plane, size, *index_bytes) for plane in planes))


def _one_by_one(builder: Any, table: Any, size: int, indices: list[Any]) -> list[Any]:
    table, results = builder.bitcast(table, I16.as_pointer()), []
    for vector in indices:
        masked, found = builder.and_(builder.bitcast(vector, _shorts()), _filled(_shorts(), size - 1)), _shorts()(None)
        for lane in map(I32, range(_shorts().count)):
            index = builder.zext(builder.extract_element(masked, lane), I64)
            found = builder.insert_element(found, builder.load(builder.gep(table, [index])), lane)
        results.append(found)
    return results


def entries_table(entries: NDArray[np.uint16]) -> NDArray[np.int32]:
    """As `look_up_entries` reads them: the entries, and then for some CPUs their low bytes and their high bytes."""
    pairs = entries.view(np.uint8).reshape(-1, 2)
    return np.concatenate([pairs.ravel(), *pairs.T]).view(np.int32)


@primitive
def look_up_entries(_: Any, table: Any, size: Any, indices: Any) -> Any:
    """Replaces each half of each lane of two vectors with that one of the 16-bit entries of an `entries_table`.

    The size is a literal power of two, 256 or more. An index is taken modulo the size, so none can leave the table.
    """
    if not isinstance(size, types.IntegerLiteral):
        raise RequireLiteralValue(size)

    def emit(builder: Any, address: Any, _: Any, pair: Any) -> Any:
        look_up = _by_permuting if "avx512vbmi" in FEATURES and not on_gpu() else _one_by_one
        found = look_up(builder, address, size.literal_value, [builder.extract_value(pair, each) for each in (0, 1)])
        return cgutils.pack_array(builder, [builder.bitcast(each, WORDS.ir) for each in found])

    return indices(table, size, indices), emit


@primitive
def select_bytes(_: Any, flags: Any, masks: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen` in the bytes whose mask shares a bit with the lowest byte of their lane of `flags`."""

    def emit(builder: Any, *vectors: Any) -> Any:
        flags, masks, chosen, otherwise = (builder.bitcast(each, _bytes()) for each in vectors)
        lowest = builder.shuffle_vector(flags, flags, words([byte // 4 * 4 for byte in range(_bytes().count)]))
        is_set = builder.icmp_unsigned("!=", builder.and_(lowest, masks), _filled(_bytes(), 0))
        return builder.bitcast(builder.select(is_set, chosen, otherwise), WORDS.ir)

    return WORDS(WORDS, WORDS, WORDS, WORDS), emit


@primitive
def ternary_digits(_: Any, fractions: Any, power: Any) -> Any:
    """Each byte counts 256ths. This multiplies it by a power of three, and gives the first digit after the point."""

    def emit(builder: Any, fractions: Any, power: Any) -> Any:
        first = builder.insert_element(ir.Constant(_bytes(), None), builder.trunc(power, I8), I32(0))
        powers = builder.shuffle_vector(first, first, words([0] * _bytes().count))
        moved = builder.mul(builder.bitcast(fractions, _bytes()), powers)
        thirds = (builder.icmp_unsigned(">", moved, _filled(_bytes(), 256 * each // 3)) for each in (1, 2))
        return builder.bitcast(builder.add(*(builder.zext(each, _bytes()) for each in thirds)), WORDS.ir)

    return WORDS(WORDS, types.int64), emit
