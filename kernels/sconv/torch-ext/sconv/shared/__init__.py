"""The Triton kernels and their launches. Every GPU runs these, as does the interpreter."""
