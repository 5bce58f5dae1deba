"""The product in plain Triton, for every GPU and the interpreter."""
