"""The steps of matrix products on a GPU."""

PAIRS_PER_BLOCK = 64
