"""Triton kernels. A tensor is a pointer and the stride between its rows, and `count` points to the number of rows.

Nothing that Triton compiles into a kernel, be it a tile's shape or an argument's alignment, depends on the batch or on
the engine's options. So a row always meets the same machine code, and that is what fixes each summation order.
"""
