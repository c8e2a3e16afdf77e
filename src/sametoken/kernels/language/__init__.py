"""The small language that kernels are written in, and its compiler. No other package touches Numba or LLVM."""
