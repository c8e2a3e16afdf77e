"""The CPU that kernels are compiled for. Only speed depends on anything here."""

import llvmlite.binding as llvm
from numba import config

TRIPLE: str = llvm.get_process_triple()
IS_X86 = TRIPLE.startswith("x86_64")
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))

# NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose another CPU, as they do for Numba itself.
CPU_NAME: str = config.CPU_NAME or llvm.get_host_cpu_name()


def _features() -> str:
    if config.CPU_FEATURES is not None:
        return str(config.CPU_FEATURES)
    try:
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list them on every system
        return ""


CPU_FEATURES = _features()
FEATURES = frozenset(name[1:] for name in CPU_FEATURES.split(",") if name.startswith("+"))
HAS_FLOAT16 = IS_ARM or "f16c" in FEATURES

# The largest tile of accumulators that leaves registers for its operands: 24 of AVX-512's 32
# registers, 12 of AVX2's 16, 24 of NEON's 32.
TILE_ROWS, TILE_VECTORS = (12, 2) if "avx512f" in FEATURES else (6, 1)
