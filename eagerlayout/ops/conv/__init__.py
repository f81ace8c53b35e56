"""Convolutions: which layout each runs in, and whose kernel runs it."""
