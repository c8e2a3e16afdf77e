"""All that machine code depends on, besides its source."""

import llvmlite
import numba

from .target import CPU_FEATURES, CPU_NAME, TRIPLE

TOOLCHAIN = f"{TRIPLE} {CPU_NAME} {CPU_FEATURES} numba {numba.__version__} llvmlite {llvmlite.__version__}"
