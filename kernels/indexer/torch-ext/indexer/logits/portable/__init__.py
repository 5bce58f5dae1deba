"""The logits in plain Triton, for every GPU."""
