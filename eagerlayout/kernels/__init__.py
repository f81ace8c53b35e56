"""Triton kernels: generating their source, compiling it, and interpreting it on the CPU."""
