"""Weights in the layouts that the kernels read. The CPU packs them, and a GPU gets a copy of the same bytes."""
