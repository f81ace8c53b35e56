"""The benchmark of work whose sizes change on every step."""
