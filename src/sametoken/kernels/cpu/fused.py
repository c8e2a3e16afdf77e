"""What a `FusedLinear` does before and after its product, in a thread's scratch. Each rounds as in its own kernel.

These call the staging and product kernels by address, with a copy of their `arguments` that points into the scratch.
"""

from ..activations import apply_activation
from ..constants import NO_ACTIVATION
from ..language.compiler import Kernel
from ..language.cpu.threads import call_entry
from ..language.pointers import Floats, Ints, Longs, as_address, as_longs
from ..language.primitive import inline
from ..language.vectors import LANES, Vec, load, store
from ..norms import normalize_row

ARGUMENT_FLOATS = 2 * LANES
"""The copy comes first in the scratch."""


@inline
def copy_arguments(arguments: Longs, num_words: int, scratch: Floats) -> Longs:
    words = as_longs(as_address(scratch))
    for index in range(num_words):
        words[index] = arguments[index]
    return words


@Kernel
def normalize_and_stage(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    entry: int,
    arguments: Longs,
    num_words: int,
    num_parts: int,
    x: Floats,
    stride: int,
    width: int,
    weight: Floats,
    bias: Floats,
    has_bias: int,
    centered: int,
    epsilon: float,
) -> None:
    """A staging kernel's second and third words are its input and that input's stride."""
    words, normalized = copy_arguments(arguments, num_words, scratch), scratch + ARGUMENT_FLOATS
    words[1], words[2] = as_address(normalized), 0
    for row in range(start, stop):
        normalize_row(x + row * stride, normalized, width, weight, bias, has_bias, centered, epsilon, (0, 1))
        for columns in range(num_parts):
            call_entry(entry, row, row + 1, columns, 0, words)


@inline
def _biased(sums: Floats, bias: Floats, has_bias: int) -> Vec:
    return load(sums) + load(bias) if has_bias else load(sums)


@Kernel
def multiply_and_finish(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    entry: int,
    arguments: Longs,
    num_words: int,
    sums_offset: int,
    part_width: int,
    width: int,
    is_gated: int,
    bias: Floats,
    has_bias: int,
    activation: int,
    residual: Floats,
    residual_stride: int,
    has_residual: int,
    y: Floats,
    y_stride: int,
) -> None:
    """A product's last two words are its output and that output's stride. Its own scratch ends at `sums_offset`.

    If it `is_gated`, it has twice `width` outputs, and `part_width` divides `width`.
    """
    words, sums, first = copy_arguments(arguments, num_words, scratch), scratch + sums_offset, part * part_width
    stride = words[num_words - 1]
    for half in range(1 + is_gated):
        words[num_words - 2] = as_address(sums + (half * (part_width - width) - first - start * stride))
        call_entry(entry, start, stop, part + half * width // part_width, as_address(scratch + ARGUMENT_FLOATS), words)
    for row in range(start, stop):
        own = sums + ((row - start) * stride - first)
        for k in range(first, min(first + part_width, width), LANES):
            result = _biased(own + k, bias + k, has_bias)
            if activation != NO_ACTIVATION:
                result = apply_activation(activation, result)
            if is_gated:
                result = result * _biased(own + (part_width + k), bias + (width + k), has_bias)
            if has_residual:
                result = load(residual + (row * residual_stride + k)) + result
            store(y + (row * y_stride + k), result)


@Kernel
def for_each_expert(
    start: int,
    stop: int,
    part: int,
    scratch: Floats,
    entry: int,
    arguments: Longs,
    num_words: int,
    blocks: Ints,
    num_parts: int,
) -> None:
    """Calls a product's kernel with its expert's row of `arguments`. Consecutive items read consecutive weights."""
    for task in range(start, stop):
        block = blocks + 3 * (task // num_parts)
        call_entry(entry, block[1], block[2], task % num_parts, as_address(scratch), arguments + block[0] * num_words)
