"""The sizes and codes on which kernels and their callers agree."""

LANES = 16

PAGE_SIZE = 16
"""The number of tokens whose keys and values one page holds."""

PANEL = 2 * LANES
"""Weights lie in panels of this many outputs."""

GROUP = 32
"""The inputs that share a scale in a quantised product."""

SUM_BLOCK = 128
"""The inputs of one chain in a product of floats."""

STAGED_PART = 2048  # the columns in a part of any staging kernel
NO_SLOT = NO_ACTIVATION = -1
BAD_LOGITS, NO_TOKEN_LEFT = -1, -2  # what the sampling kernel gives in place of a token
