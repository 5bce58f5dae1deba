"""The only path, in Triton."""
