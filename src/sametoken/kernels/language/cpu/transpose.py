"""Transposes words in registers."""

from typing import Any

from numba import types

from ....utils.floats import FLOAT16
from ..primitive import I8, I64, primitive
from ..shorts import emit_widen_float16
from ..vectors import LANES, WORDS, emit_load, emit_store, emit_strided, words

_INTERLEAVED = [[at for lane in range(first, first + LANES // 2) for at in (lane, LANES + lane)] for first in (0, 8)]


def _emit_columns(builder: Any, vectors: list[Any], target: Any) -> None:
    for _ in range(4):
        pairs = zip(vectors[: LANES // 2], vectors[LANES // 2 :], strict=True)
        vectors = [builder.shuffle_vector(*pair, words(order)) for pair in pairs for order in _INTERLEAVED]
    for at, vector in zip(emit_strided(builder, target, I64(LANES), LANES), vectors, strict=True):
        emit_store(builder, at, vector)


@primitive
def transpose_words(_: Any, address: Any, row_bytes: Any, target: Any) -> Any:
    """Writes the 16 columns of the 16 rows of words at an address, as one vector after the other."""

    def emit(builder: Any, address: Any, row_bytes: Any, target: Any) -> None:
        rows = emit_strided(builder, builder.inttoptr(address, I8.as_pointer()), row_bytes, LANES)
        _emit_columns(builder, [emit_load(builder, row, WORDS.ir) for row in rows], target)

    return types.none(types.int64, types.int64, target), emit


@primitive
def transpose_floats(_: Any, pointer: Any, stride: Any, target: Any) -> Any:
    """The same for rows of float32 or float16 that are `stride` elements apart. The columns are float32."""
    widen = emit_widen_float16 if pointer.stored == FLOAT16 else emit_load

    def emit(builder: Any, address: Any, stride: Any, target: Any) -> None:
        _emit_columns(builder, [widen(builder, row) for row in emit_strided(builder, address, stride, LANES)], target)

    return types.none(pointer, types.int64, target), emit
