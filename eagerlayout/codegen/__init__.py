"""Generating a kernel's source from its program."""
