"""The benchmark of fusible blocks."""
