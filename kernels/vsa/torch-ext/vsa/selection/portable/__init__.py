"""In Triton, for every GPU and the interpreter."""
