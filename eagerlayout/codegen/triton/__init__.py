"""Triton kernels: generating their source, and interpreting it on the CPU."""
