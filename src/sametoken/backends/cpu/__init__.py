"""The CPU backend: a graph is lowered once to a program of Numba kernels, which a pool of threads runs."""
