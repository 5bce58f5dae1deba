"""diffusers' models on these kernels."""
