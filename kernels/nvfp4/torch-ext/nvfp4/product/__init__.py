"""Products with NVFP4 weights."""
