"""Plain Triton, for any GPU and the interpreter."""
