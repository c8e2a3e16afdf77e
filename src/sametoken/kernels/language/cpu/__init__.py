"""Instructions that only CPUs have, and the way from LLVM IR to their machine code."""
