"""What the benchmarks share: worker processes, variants, clocks and output."""
