"""The Triton kernels, which every GPU runs, as does the interpreter."""
