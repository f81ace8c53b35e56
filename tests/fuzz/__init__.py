"""A seeded stateful fuzzer. A program is a list of Python statements, run with and without eagerlayout."""
