"""The tracer, which records how an op decomposes into primitives, for C++ to repeat at each call."""
