"""Where a decoder puts its results: in memory, as the lines of a panel, or in a GPU's registers."""

from typing import Any

from numba import types

from ..constants import PANEL
from .pointers import PointerType
from .primitive import I64, primitive
from .vectors import WORDS, emit_store


@primitive
def set_line(_: Any, lines: Any, index: Any, vector: Any) -> Any:
    """`lines` is a pointer to words that are a PANEL apart, or `word_registers`."""

    def emit(builder: Any, first: Any, index: Any, vector: Any) -> None:
        if isinstance(lines, PointerType):
            emit_store(builder, builder.gep(first, [builder.mul(index, I64(PANEL))]), vector)
        else:
            builder.store(vector, builder.gep(first, [index]))

    return types.none(lines, types.int64, WORDS), emit
