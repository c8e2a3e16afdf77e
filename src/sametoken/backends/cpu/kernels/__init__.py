"""The CPU kernels. They check no bounds, and each docstring gives the order of its sums.

A row of activations is followed by padding, so a kernel may read and write whole vectors past a row's width.
What it reads there is garbage, perhaps NaN, and must be selected away before it meets a real value.
"""
