"""The product on FP4 tensor cores. It is opt-in, since it has only been compiled."""
