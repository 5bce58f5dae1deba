"""Variable-length attention in Triton: every GPU, every shape and stride, and the interpreter."""
