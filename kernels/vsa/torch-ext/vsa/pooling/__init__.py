"""The mean of each block, and its gradient."""
