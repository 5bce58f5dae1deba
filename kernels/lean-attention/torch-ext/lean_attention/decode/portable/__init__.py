"""The Triton path: every GPU, every shape and stride, and the interpreter."""
