"""The backend for an NVIDIA GPU, which runs the kernels' PTX through the driver API."""
