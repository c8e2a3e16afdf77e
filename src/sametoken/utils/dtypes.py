"""Block formats as NumPy types, so that a matrix of them can be sliced and stacked like any other."""

import numpy as np

MXFP4_BLOCK = 32
MXFP4 = np.dtype([("scale", np.uint8), ("codes", np.uint8, MXFP4_BLOCK // 2)])
"""A power of two with a bias of 127, and the E2M1 floats that it scales, the earlier of each pair in the low nibble."""
