"""The kernels, and the language that they are written in. They check no bounds, and each gives the order of its sums.

Those in this folder are compiled for both a CPU and a GPU. Products and attention have a schedule for each, in `cpu`
and `cuda`, around the same arithmetic and the same readers of weights.

A row of activations is followed by padding, so a kernel may read and write whole vectors past a row's width.
What it reads there is garbage, perhaps NaN, and must be selected away before it meets a real value.
"""
