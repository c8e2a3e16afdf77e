"""Instructions that only GPUs have, and the way from LLVM IR to PTX."""
