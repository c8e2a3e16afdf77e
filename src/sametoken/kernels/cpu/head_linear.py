"""A product for each head. Order: that of the ordinary product, whose staging and kernel it calls by address.

A task is some rows of one head. It stages them and multiplies them in its thread's scratch, and then copies exactly its
own columns out, since a product writes whole panels and the next head's columns may be another thread's.
"""

from ..language.compiler import Kernel
from ..language.cpu.threads import call_entry
from ..language.pointers import Floats, Longs, as_address
from ..language.primitive import inline
from ..language.vectors import LANES, load, store
from .fused import ARGUMENT_FLOATS, copy_arguments

_STAGE_INPUT, _STAGE_TARGET, _PRODUCT_INPUT = 1, 4, 3  # among the words of their arguments


@inline
def _copy_exactly(target: Floats, source: Floats, width: int) -> None:
    for k in range(0, width - LANES + 1, LANES):
        store(target + k, load(source + k))
    for k in range(width - width % LANES, width):
        target[k] = source[k]


@Kernel
def multiply_head(
    start: int,
    stop: int,
    head: int,
    scratch: Floats,
    stage_entry: int,
    stage_arguments: Longs,
    num_stage_words: int,
    num_stage_parts: int,
    product_entry: int,
    product_arguments: Longs,
    num_product_words: int,
    weights_word: int,
    head_bytes: int,
    staged_offset: int,
    sums_offset: int,
    x: Floats,
    x_stride: int,
    num_inputs: int,
    appended: Floats,
    appended_stride: int,
    num_appended: int,
    y: Floats,
    y_stride: int,
    num_outputs: int,
) -> None:
    """The arguments are those for the first head. A product's last two words are its output and that one's stride."""
    staged, sums, own = scratch + staged_offset, scratch + sums_offset, as_address(scratch + ARGUMENT_FLOATS)
    words = copy_arguments(stage_arguments, num_stage_words, scratch)
    words[_STAGE_INPUT], words[_STAGE_TARGET] = (
        as_address(x + (start * x_stride + head * num_inputs)),
        as_address(staged),
    )
    for columns in range(num_stage_parts):
        call_entry(stage_entry, 0, stop - start, columns, own, words)
    words = copy_arguments(product_arguments, num_product_words, scratch)
    words[_PRODUCT_INPUT], words[num_product_words - 2] = as_address(staged), as_address(sums)
    words[weights_word] += head * head_bytes
    call_entry(product_entry, 0, stop - start, 0, own, words)
    for row in range(start, stop):
        target = y + (row * y_stride + head * (num_outputs + num_appended))
        _copy_exactly(target, sums + (row - start) * words[num_product_words - 1], num_outputs)
        _copy_exactly(target + num_outputs, appended + (row * appended_stride + head * num_appended), num_appended)
