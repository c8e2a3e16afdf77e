"""The CPU that kernels are compiled for. Only speed depends on anything here."""

import ctypes
import sys

import llvmlite.binding as llvm
from numba import config

TRIPLE: str = llvm.get_process_triple()
IS_X86 = TRIPLE.startswith("x86_64")
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))

# NUMBA_CPU_NAME and NUMBA_CPU_FEATURES choose another CPU, as they do for Numba itself.
CPU_NAME: str = config.CPU_NAME or llvm.get_host_cpu_name()

# For each Arm feature: its number on Windows, its name on macOS, and its entry and bit in Linux's auxiliary vector.
_ARM_FEATURES = {"dotprod": (43, b"FEAT_DotProd", 16, 20), "i8mm": (66, b"FEAT_I8MM", 26, 13)}


def _has_arm_feature(name: str) -> bool:
    """The operating system knows, and LLVM's list may leave it out."""
    windows_number, macos_name, linux_entry, linux_bit = _ARM_FEATURES[name]
    if sys.platform == "win32":
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(windows_number))
    libc = ctypes.CDLL(None)
    if sys.platform == "darwin":
        value, size = ctypes.c_int32(), ctypes.c_size_t(4)
        key = b"hw.optional.arm." + macos_name
        libc.sysctlbyname(key, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
        return bool(value.value)
    return sys.platform == "linux" and bool(libc.getauxval(ctypes.c_ulong(linux_entry)) >> linux_bit & 1)


def _features() -> str:
    if config.CPU_FEATURES is not None:
        return str(config.CPU_FEATURES)
    try:
        listed = str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:  # LLVM cannot list them on every system
        listed = ""
    added = [f"+{name}" for name in _ARM_FEATURES if IS_ARM and _has_arm_feature(name)]
    return ",".join(filter(None, [listed, *added]))


CPU_FEATURES = _features()
FEATURES = frozenset(name[1:] for name in CPU_FEATURES.split(",") if name.startswith("+"))
HAS_FLOAT16 = IS_ARM or "f16c" in FEATURES

# The largest tile of accumulators that leaves registers for its operands: 24 of AVX-512's 32
# registers, 12 of AVX2's 16, 24 of NEON's 32. Whatever else differs between CPUs is measured, in `tuning`.
TILE_ROWS, TILE_VECTORS = (12, 2) if "avx512f" in FEATURES else (6, 1)
