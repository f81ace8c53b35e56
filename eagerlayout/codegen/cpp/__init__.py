"""Writes C++ kernels for the CPU. They include only rt/, since torch's headers take seconds to compile."""
