"""The logits on Hopper, in Gluon."""
