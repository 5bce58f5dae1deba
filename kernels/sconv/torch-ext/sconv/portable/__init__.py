"""What the Triton kernels of all four operations share."""
