"""Kernels as a C library that needs neither Python nor LLVM."""
