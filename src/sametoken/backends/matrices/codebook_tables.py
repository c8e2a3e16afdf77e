"""Builds the tables of a codebook type from the gguf package's own codebook.

An entry of a codebook is 4 or 8 weights, each of which is one of a few *levels*. The tables hold it in 16 bits: a
nibble for each weight of a step, which for 8 weights has the first step's level below the second's. Before the entries
come two vectors, which give the code of a nibble in the first step and in the second.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from ...kernels.codebook_readers import ENTRIES, READERS
from ...kernels.language.codebooks import entries_table
from ...utils.weight_types import CodebookType
from ..cpu.memory import allocate

_NIBBLE_SHIFTS = np.array([0, 8, 4, 12])  # of a step's weights: one shift then moves each into a byte of its own


@functools.cache
def tables_of(kind: CodebookType) -> NDArray[np.int32] | int:
    """It is 0 for a type without a codebook."""
    import gguf  # only those who open a GGUF file need it

    definition = getattr(gguf.quants, kind.name)
    definition.init_grid()
    if definition.grid is None:
        return 0
    levels, grid = np.unique(definition.grid, return_inverse=True)
    if delta := getattr(definition, "delta", 0):
        levels = (levels + delta) / delta
    steps = grid.reshape(definition.grid_shape[0], -1, 4)  # [entry, step, weight]
    level_bits = 4 // steps.shape[1]
    shifts = level_bits * np.arange(steps.shape[1])[:, None]
    entries = entries_table((steps << shifts + _NIBBLE_SHIFTS).sum((1, 2)).astype(np.uint16))
    codes = np.resize(levels + READERS[kind.name].offset, 2**level_bits)[(np.arange(16) >> shifts) % 2**level_bits]
    tables = allocate(ENTRIES + len(entries), np.int32)
    tables[:ENTRIES].view(np.uint8).reshape(2, -1, 16)[:] = codes[:, None]
    tables[ENTRIES:] = entries
    return tables
