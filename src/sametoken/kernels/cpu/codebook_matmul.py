"""Products with codebook types, whose weights are decoded a chunk of a panel at a time.

Order: that of `integer_matmul`, whose kernel multiplies the decoded chunk. Only the decoder is a type's own.
"""

import functools

from ...utils.weight_types import CodebookType
from ..codebook_readers import READERS, SMALL_OFFSET, codebook_decoder
from ..constants import GROUP
from ..language.compiler import Kernel
from ..language.pointers import Ints
from ..language.vectors import LANES
from ..layouts import Layout
from ..readers import STEPS
from .integer_matmul import after_unpacking, unpacked_layout
from .walk import Method


@functools.cache
def decoded_layout(kind: CodebookType) -> Layout:
    _, offset, num_runs = READERS[kind.name]
    return unpacked_layout(num_runs, False, True, STEPS if offset <= SMALL_OFFSET else 0)._replace(offset=offset)


@functools.cache
def unpacker(kind: CodebookType) -> Kernel:
    _, decode_group, block_words, block_groups, *_ = codebook_decoder(kind)
    group_words = decoded_layout(kind).num_words

    def decode(start: int, stop: int, part: int, target: Ints, panel: Ints, tables: Ints) -> None:
        for index in range(2 * (start // GROUP), 2 * (stop // GROUP)):
            number, half = index // 2, index % 2
            lines = target + ((number - start // GROUP) * group_words + half * LANES)
            decode_group(panel + number // block_groups * block_words, tables, half, number % block_groups, lines)

    decode.__name__ = f"decode_{kind.name}"
    return Kernel(decode)


def codebook_method(kind: CodebookType) -> Method:
    return after_unpacking(decoded_layout(kind), unpacker(kind))
