"""Generates a kernel's source from its IR, a `Program`."""
