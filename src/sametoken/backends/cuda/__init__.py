"""The operations as Triton kernels on an NVIDIA GPU. torch provides the memory, the streams and the graphs."""
