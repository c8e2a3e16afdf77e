"""The CPU backend: a forward pass is recorded once as a program of Numba kernels, which a team of threads runs."""
