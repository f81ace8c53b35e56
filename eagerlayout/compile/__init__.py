"""Compiling kernels: the service, its worker processes and the disk cache."""
