"""Block-sparse attention in Triton, for every GPU and the interpreter."""
