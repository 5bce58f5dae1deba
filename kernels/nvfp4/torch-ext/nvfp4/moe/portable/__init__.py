"""The grouped product in Triton, for every GPU and the interpreter."""
